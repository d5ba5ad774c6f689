"""Array kernels. They know arrays and bit widths, never a method's name. Not public API.

``reference`` (NumPy) defines every answer. ``cpu`` (Numba) and ``gpu`` (Triton) match it bit for
bit. ``coders`` run on the CPU alone. Nothing here imports Flower, and only ``gpu`` imports torch.
"""
