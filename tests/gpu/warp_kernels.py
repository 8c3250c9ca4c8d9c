import warp as wp

Matrix = wp.array2d(dtype=float)


@wp.kernel
def product(x: Matrix, w: Matrix, out: Matrix):
    row, column, inner = wp.tid()
    wp.atomic_add(out, row, column, x[row, inner] * w[inner, column])


@wp.kernel
def squash(x: Matrix, inner: Matrix, scale: float, out: Matrix):
    row, column = wp.tid()
    out[row, column] = wp.tanh(inner[row, column]) * scale + x[row, column]
