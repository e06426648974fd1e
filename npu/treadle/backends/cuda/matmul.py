"""Products with a `Matrix`: which kernel makes one, with what tile, and from what inputs."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from treadle.backends.cuda import inputs, products
from treadle.backends.cuda.codes import RUN, encoding_of
from treadle.backends.cuda.tiles import Case, Tile, Tiles, row_class
from treadle.backends.operands import Layout, Matrix
from treadle.weights.formats import int8

_VALUES_AT_ONCE = 1024
_LEAST_RUNS = 2  # A tensor core's product is at least 16 deep.


@dataclass(frozen=True)
class Groups:
    """Which of a stack's matrices makes each row of a product."""

    matrices: Tensor
    order: Tensor | None = None
    """The rows, sorted by matrix. Without it, each row reads its matrix by itself."""
    bounds: Tensor | None = None
    """`[count + 1]`: each matrix's stretch of `order`."""


def case_of(layout: Layout, rows: int) -> Case:
    return Case(layout.format.name if layout.format else "floats", row_class(rows), layout.inputs, sum(layout.outputs))


def _default_tile(layout: Layout, rows: int, dtype: torch.dtype) -> Tile:
    """For `rows` of each matrix. With few, narrow tiles make more programs, and deep ones more loads at once."""
    if rows == 1:
        return Tile("vector", columns=8 if layout.format else 4)
    if dtype == torch.float32:  # Its exact product has no tensor cores, and a large one would not fit in registers.
        return Tile("matrix", 16, 32, 64, stages=2)
    if rows <= 16:
        return Tile("matrix", 16, 32, 256, warps=2, stages=3)
    return Tile("matrix", 64, 64, 64, stages=3) if rows <= 128 else Tile("matrix", 128, 128, 64, warps=8, stages=3)


def multiply(x: Tensor, matrix: Matrix, residual: Tensor | None, tiles: Tiles) -> Tensor:
    layout = matrix.layout
    if not len(x):
        return x.new_empty(0, layout.width)
    if matrix.sections:
        out = torch.cat([multiply(x, section, None, tiles) for section in matrix.sections], dim=1)
        return out if residual is None else out.add_(residual)
    tile = tile_for(layout, len(x), x.dtype, tiles)
    if tile.kernel == "cublas":
        return _by_cublas(x, matrix, residual)
    return _launch(x, matrix, residual, None, tile)


def multiply_groups(x: Tensor, matrix: Matrix, groups: Groups, tiles: Tiles) -> Tensor:
    """If the product has n times the rows of `x`, each of those makes n consecutive ones."""
    layout = matrix.layout
    rows = 1 if groups.order is None else max(groups.matrices.numel() // layout.count, 2)
    tile = tile_for(layout, rows, x.dtype, tiles)
    if tile.kernel != ("vector" if rows == 1 else "matrix"):
        tile = _default_tile(layout, rows, x.dtype)
    return _launch(x, matrix, None, groups, tile)


def look_up(ids: Tensor, table: Matrix, dtype: torch.dtype) -> Tensor:
    """Rows of the weights themselves."""
    tensors, encoding = table.tensors, encoding_of(table.layout.format)
    if not table.layout.format:
        return tensors["weight"][0].index_select(0, ids)
    words = tensors["weight"].shape[2]
    rows = ids.new_empty(len(ids), words * encoding.planes, dtype=dtype)
    products.restore_rows[(len(ids), triton.cdiv(words, _VALUES_AT_ONCE))](
        ids, tensors["weight"], tensors["scales"], tensors.get("units"), rows, words, *encoding, _VALUES_AT_ONCE
    )
    if "rotation" in tensors:
        rows = (rows.view(-1, int8.GROUP) @ tensors["rotation"].T).view(rows.shape)
    if "order" in tensors:
        rows = torch.empty_like(rows).index_copy_(1, tensors["order"].long(), rows)
    return rows[:, : table.layout.inputs]


def tile_for(layout: Layout, rows: int, dtype: torch.dtype, tiles: Tiles) -> Tile:
    if dtype != torch.float32 and (measured := tiles.find(case_of(layout, rows))):
        return measured
    return _default_tile(layout, rows, dtype) if rows == 1 or layout.format else Tile("cublas")


def _by_cublas(x: Tensor, matrix: Matrix, residual: Tensor | None) -> Tensor:
    layout, weight, bias = matrix.layout, matrix.tensors["weight"][0], matrix.tensors.get("bias")
    if bias is None and not layout.gate:
        # With beta at 0, what the new rows held is not read.
        out, beta = (x.new_empty(len(x), layout.width), 0) if residual is None else (residual, 1)
        return out.addmm_(x, weight.T, beta=beta, alpha=layout.scale)
    out = x.new_empty(len(x), layout.width)
    products.finish_product[(len(x), triton.cdiv(layout.width, _VALUES_AT_ONCE))](
        x @ weight.T, bias, residual, out, float(layout.scale), layout.width, layout.gate, _VALUES_AT_ONCE
    )
    return out


def _launch(x: Tensor, matrix: Matrix, residual: Tensor | None, groups: Groups | None, tile: Tile) -> Tensor:
    layout, encoding, weight = matrix.layout, encoding_of(matrix.layout.format), matrix.tensors["weight"]
    rows, words = groups.matrices.numel() if groups else len(x), weight.shape[2]
    out, blocks = x.new_empty(rows, layout.width), triton.cdiv(sum(layout.outputs), tile.columns)
    if tile.kernel == "vector" and encoding.BITS and not encoding.IS_FLOAT:
        (x, steps), weight = inputs.as_integers(x, matrix, encoding.planes), weight.view(torch.int32)
    else:
        x, steps = inputs.as_floats(x, matrix), None
    operands = x, weight, *map(matrix.tensors.get, ("scales", "units", "bias")), residual, out
    shared: dict[str, Any] = {
        "row_count": rows,
        "scale": float(layout.scale),
        "INPUTS": x.shape[1],
        "WORDS": words,
        "WIDTH": layout.width,
        "GATE": layout.gate,
        "COPIES": rows // len(x),
        "BLOCK_COLUMNS": tile.columns,
        "num_stages": tile.stages,
        **encoding._asdict(),
    }
    if tile.kernel == "vector":
        warps = min(tile.warps, triton.next_power_of_2(triton.cdiv(words, 32 * RUN.value)))
        products.vector_product[(rows * blocks,)](
            *operands, steps, groups and groups.matrices, BLOCK_RUNS=32 * warps, num_warps=warps, **shared
        )
        return out
    # Each matrix's last tile may be all but empty. This bound needs no count from the device.
    row_tiles = min(rows, rows // tile.rows + layout.count) if groups else triton.cdiv(rows, tile.rows)
    products.matrix_product[(row_tiles, blocks)](
        *operands,
        groups and groups.order,
        groups and groups.bounds,
        COUNT=layout.count,
        BLOCK_COUNT=triton.next_power_of_2(layout.count),
        BLOCK_ROWS=tile.rows,
        BLOCK_RUNS=max(tile.depth // (RUN.value * encoding.planes), _LEAST_RUNS),
        num_warps=tile.warps,
        **shared,
    )
    return out
