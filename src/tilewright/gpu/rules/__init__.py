"""The lowering of each tile operation. Importing this package fills the tables."""

from tilewright.gpu.rules import control, elements, folds, foreign, memory, messages, products, shapes

__all__ = ["control", "elements", "folds", "foreign", "memory", "messages", "products", "shapes"]
