"""Primitives shared by the Numba kernels: a register-blocked matrix product and a parallel loop.

The BLAS in torch's and NumPy's wheels has too much call overhead for small matrices, and may not use AVX-512.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from flickerlab.ops.box import split_evenly
from flickerlab.ops.image import Pixels

PANEL_WIDTH = 32
"""The number of product columns that `multiply_matrices` computes per block."""
_MIN_ITEMS_PER_THREAD = 48
"""With fewer tiles or queries per thread, the threading overhead exceeds the gain."""


def run_in_parallel(process_range: Callable[[int, int], None], count: int) -> None:
    """Call `process_range(start, stop)` on a partition of `range(count)`, with up to `torch.get_num_threads()`."""
    local_range, *pool_ranges = split_evenly(0, count, min(torch.get_num_threads(), count // _MIN_ITEMS_PER_THREAD))
    with ThreadPoolExecutor(max(1, len(pool_ranges))) as pool:
        futures = [pool.submit(process_range, *part) for part in pool_ranges]
        process_range(*local_range)
        for future in futures:
            future.result()


def _build_block_intrinsic(_: Any, left: Any, right: Any, product: Any, top: Any, start: Any, rows: Any) -> Any:
    """Generate the intrinsic that fills `product[top : top + rows, start : start + PANEL_WIDTH]`; `rows` is literal."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        a, b, c = (context.make_array(signature.args[i])(context, builder, values[i]) for i in range(3))
        # Accumulators for six rows occupy 12 AVX-512 or AVX2 registers, or 24 NEON registers.
        lanes = PANEL_WIDTH if "+avx512f" in context.codegen().magic_tuple()[2] else PANEL_WIDTH // 2
        vector = ir.VectorType(ir.FloatType(), lanes)
        lane_zero = ir.Constant(ir.VectorType(ir.IntType(32), lanes), None)
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{lanes}f32"
        )

        def get_pointer(array: Any, row: Any, column: Any, element_type: Any) -> Any:
            offset = builder.mul(row, builder.extract_value(array.strides, 0))
            row_start = builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [offset])
            return builder.bitcast(
                builder.gep(builder.bitcast(row_start, array.data.type), [column]), element_type.as_pointer()
            )

        indices = [builder.add(values[3], cgutils.intp_t(row)) for row in range(rows.literal_value)]
        for lane in range(0, PANEL_WIDTH, lanes):
            column = builder.add(values[4], cgutils.intp_t(lane))
            accumulators = [cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for _ in indices]
            with cgutils.for_range(builder, builder.extract_value(a.shape, 1)) as loop:
                factors = builder.load(get_pointer(b, loop.index, column, vector), align=4)
                for row, accumulator in zip(indices, accumulators, strict=True):
                    scalar = builder.load(get_pointer(a, row, loop.index, ir.FloatType()))
                    broadcast = builder.insert_element(ir.Constant(vector, None), scalar, cgutils.int32_t(0))
                    broadcast = builder.shuffle_vector(broadcast, broadcast, lane_zero)
                    builder.store(
                        builder.call(multiply_add, [broadcast, factors, builder.load(accumulator)]), accumulator
                    )
            for row, accumulator in zip(indices, accumulators, strict=True):
                builder.store(builder.load(accumulator), get_pointer(c, row, column, vector), align=4)

    return types.void(left, right, product, types.intp, types.intp, rows), generate_code


_multiply_block: Any = intrinsic(prefer_literal=True)(_build_block_intrinsic)


@numba.njit(nogil=True, forceinline=True)
def multiply_matrices(left: Pixels, right: Pixels, product: Pixels) -> None:
    """Compute `product[:] = left @ right`. Rows must be contiguous, and the width a multiple of `PANEL_WIDTH`."""
    rows, columns = product.shape
    blocked_rows = rows - rows % 6
    for start in range(0, columns, PANEL_WIDTH):
        for top in range(0, blocked_rows, 6):
            _multiply_block(left, right, product, top, start, 6)
        for top in range(blocked_rows, rows - 1, 2):
            _multiply_block(left, right, product, top, start, 2)
        if rows % 2:
            _multiply_block(left, right, product, rows - 1, start, 1)
