"""The lowering from the tile IR to the thread IR, by way of the GPU IR. See docs/compiler.md.

| Part | Job |
| --- | --- |
| `compile` | The passes in order |
| `tiling` | Rewrites of the tile IR that make its tiles suit a multiprocessor |
| `passes` | The passes over the GPU IR, one in each file |
| `emit` | A rule for each operation of the GPU IR, which writes thread IR and decides nothing |
| `verify` | The checks of types, of the pipelines' protocol, and of barriers and fences |
| `analysis` | What passes and checks know of a program |
| `estimate` | How long a launch takes, and what bounds it |
| `ir` | The GPU IR's types, operations and text form |
| `config`, `options`, `instructions` | What was chosen for a kernel, what was asked for, and what the target offers |
"""
