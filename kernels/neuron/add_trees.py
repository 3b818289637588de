"""Add trees to a tile's totals with exact matrix products, on one NeuronCore-v2 or later.

Words used here and in `silvic_ray/devices/neuron`:

- A *term* is a number made from a row's code: one of its bytes, or a flag that is 1 if the code
  has a given value and 0 if not. Every split is a threshold on a weighted sum of terms.
- A *group* is up to 128 leaves, and the up to 128 splits above them.
- A *seat* is a tree's place in a group. The group may hold the whole tree or a part of it.
- A *lane* is one of the outputs that are added up at once.
- A *limb* is one of three bfloat16 numbers whose sum is a leaf's value in one lane.
- A *panel* is 128 planes, terms or rows, one for each of the core's partitions.
- A *pass* is 512 rows, and a *chunk* is the groups that are loaded together.

For each group:

    goes_right = select.T @ terms > threshold         (splits, rows)
    reached    = paths.T @ goes_right == right_turns  (leaves, rows)
    values     = reached.T @ limbs                    (rows, seats x lanes x 3)

The first two products add small integers. The third has at most one non-zero product in each sum,
and a leaf's three bfloat16 limbs add up exactly in any order. So nothing rounds until the seats'
values are added to the totals, in order, with one float32 addition each. If a row reaches none of
a seat's leaves, that seat adds zero.

The compiled kernel depends only on the shapes of these tensors. A uint16 tensor holds the bits of
bfloat16 numbers.

    planes      uint8    (plane panels, planes <= 128, rows); rows is a multiple of 512
    spread      uint16   (term panels, planes, plane panels, 128)
    term_rules  float32  (128, term panels, 2): (code to match, 0) for a flag, and
                         (a negative number, 1) for a byte
    select      uint16   (chunks, 128, groups, term panels x 128)
    paths       uint16   (chunks, 128, groups, 128)
    limits      float32  (chunks, 128, groups, 2): threshold, and right turns
    limbs       uint16   (chunks, 128, groups, seats x lanes x 3); at most 128 columns a chunk
    totals      float32  (128, rows / 128, lanes); element [p, b] is row 128 b + p
"""

import nki
import nki.isa as nisa
import nki.language as nl

PARTITIONS = 128
PASS_ROWS = 512  # The sums for one pass fill one PSUM bank.
PASS_PANELS = 4
LIMBS = 3


def _load(source: nl.NkiTensor) -> nl.NkiTensor:
    tile = nl.ndarray(source.shape, dtype=source.dtype, buffer=nl.sbuf)
    nisa.dma_copy(dst=tile, src=source)
    return tile


def _compare(sums: nl.NkiTensor, op: object, limit: nl.NkiTensor) -> nl.NkiTensor:
    flags = nl.ndarray(sums.shape, dtype=nl.bfloat16, buffer=nl.sbuf)
    nisa.tensor_scalar(dst=flags, data=sums, op0=op, operand0=limit)
    return flags


def _product(weights: nl.NkiTensor, inputs: nl.NkiTensor, start: int) -> nl.NkiTensor:
    """Multiply weights (n, panels, 128) by one pass of inputs (n, panels, rows).

    The products are summed over n and over the panels.
    """
    sums = nl.ndarray((PARTITIONS, PASS_ROWS), dtype=nl.float32, buffer=nl.psum)
    for panel in range(weights.shape[1]):
        nisa.nc_matmul(
            dst=sums,
            stationary=weights[:, panel, :],
            moving=inputs[:, panel, start : start + PASS_ROWS],
            accumulate=panel > 0,
        )
    return sums


def _make_terms(
    planes: nl.NkiTensor, spread: nl.NkiTensor, term_rules: nl.NkiTensor
) -> nl.NkiTensor:
    plane_panels, plane_count, rows = planes.shape
    term_panels = spread.shape[0]
    codes = nl.ndarray((plane_count, plane_panels, rows), dtype=nl.bfloat16, buffer=nl.sbuf)
    for panel in range(plane_panels):
        nisa.dma_copy(dst=codes[:, panel, :], src=planes[panel])
    rules = _load(term_rules)
    terms = nl.ndarray((PARTITIONS, term_panels, rows), dtype=nl.bfloat16, buffer=nl.sbuf)
    for panel in range(term_panels):
        weights = _load(spread[panel]).view(nl.bfloat16)
        for start in range(0, rows, PASS_ROWS):
            sums = _product(weights, codes, start)
            matches = _compare(sums, nl.equal, rules[:, panel, 0:1])
            nisa.scalar_tensor_tensor(
                dst=terms[:, panel, start : start + PASS_ROWS],
                data=sums,
                op0=nl.multiply,
                operand0=rules[:, panel, 1:2],
                op1=nl.add,
                operand1=matches,
            )
    return terms


def _reached(
    terms: nl.NkiTensor, start: int, select: nl.NkiTensor, paths: nl.NkiTensor, limits: nl.NkiTensor
) -> nl.NkiTensor:
    """For one group and one pass, 1 where a row reaches a leaf."""
    goes_right = _compare(_product(select, terms, start), nl.greater, limits[:, 0:1])
    turns = nl.ndarray((PARTITIONS, PASS_ROWS), dtype=nl.float32, buffer=nl.psum)
    nisa.nc_matmul(dst=turns, stationary=paths, moving=goes_right, accumulate=False)
    return _compare(turns, nl.equal, limits[:, 1:2])


def _seat_values(
    terms: nl.NkiTensor,
    select: nl.NkiTensor,
    paths: nl.NkiTensor,
    limits: nl.NkiTensor,
    limbs: nl.NkiTensor,
) -> nl.NkiTensor:
    """One chunk's leaf values, of shape (128, rows / 128, groups x seats x lanes)."""
    term_panels, rows = terms.shape[1], terms.shape[2]
    groups, width = limbs.shape[1], limbs.shape[2]
    count = groups * width // LIMBS
    panels = select.reshape((PARTITIONS, groups, term_panels, PARTITIONS))
    values = nl.ndarray(
        (PARTITIONS, rows // PASS_ROWS, PASS_PANELS * count), dtype=nl.float32, buffer=nl.sbuf
    )
    for index in range(rows // PASS_ROWS):
        found = nl.ndarray(
            (PARTITIONS, PASS_PANELS, groups * width), dtype=nl.float32, buffer=nl.psum
        )
        for group in range(groups):
            reached = _reached(
                terms,
                index * PASS_ROWS,
                panels[:, group, :, :],
                paths[:, group, :],
                limits[:, group, :],
            )
            # With `reached` as the stationary matrix, the result has one row in each partition.
            # The additions in `add_trees` then use all 128 partitions.
            # `accumulate` is left out because False may clear the whole bank, earlier slices too.
            # Each slice of `found` is written only once, so nothing is added to it.
            for panel in range(PASS_PANELS):
                nisa.nc_matmul(
                    dst=found[:, panel, group * width : (group + 1) * width],
                    stationary=reached[:, panel * PARTITIONS : (panel + 1) * PARTITIONS],
                    moving=limbs[:, group, :],
                )
        nisa.tensor_reduce(
            dst=values[:, index, :],
            op=nl.add,
            data=found.reshape((PARTITIONS, PASS_PANELS * count, LIMBS)),
            axis=(2,),
        )
    return values.reshape((PARTITIONS, rows // PARTITIONS, count))


@nki.jit
def add_trees(
    planes: nl.NkiTensor,
    spread: nl.NkiTensor,
    term_rules: nl.NkiTensor,
    select: nl.NkiTensor,
    paths: nl.NkiTensor,
    limits: nl.NkiTensor,
    limbs: nl.NkiTensor,
    totals: nl.NkiTensor,
) -> nl.NkiTensor:
    terms = _make_terms(planes, spread, term_rules)
    sums = _load(totals)
    lanes = totals.shape[2]
    for chunk in range(select.shape[0]):
        values = _seat_values(
            terms,
            _load(select[chunk]).view(nl.bfloat16),
            _load(paths[chunk]).view(nl.bfloat16),
            _load(limits[chunk]),
            _load(limbs[chunk]).view(nl.bfloat16),
        )
        # Add one seat at a time: float32 addition is not associative, and AWS does not document
        # the order of addition inside a reduction.
        for first in range(0, values.shape[2], lanes):
            seat = values[:, :, first : first + lanes]
            nisa.tensor_tensor(dst=sums, data1=sums, data2=seat, op=nl.add)
    result = nl.ndarray(totals.shape, dtype=nl.float32, buffer=nl.shared_hbm)
    nisa.dma_copy(dst=result, src=sums)
    return result
