"""The setting `compile`: the step, the backward pass and the update as one graph.

1. `tracing.py` has Dynamo trace the user's step. Its guards and its bytecode keep Python's state as eager mode would.
   `blind_spots.py` refuses a trace where they are known not to.
2. `traced_graph.py` takes the graph's Python numbers out of it, so that they are inputs.
3. `programs.py` adds the backward pass and `update.py`'s operations, and has Inductor compile them for fixed shapes.
4. `graph_runner.py` calls a program with the run's tensors.
5. `compiler.py` decides what is compiled, from state that each checkpoint holds.

So a step's kernels follow from the run's state alone, and not from what this process has compiled before.
"""
