# Needs nvcc, and a Python that has Tilewright. The program that it builds needs neither.
ARCH ?= sm_90
PYTHON ?= python3

run: program
	./program

program: main.c elementwise.cu matmul.c
	nvcc -arch=$(ARCH) -O2 -o $@ $^ -lcuda

matmul.c: export.py
	$(PYTHON) export.py $(ARCH)

clean:
	rm -f program matmul.c matmul.h

.PHONY: run clean
