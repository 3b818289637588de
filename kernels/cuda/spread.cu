// Spread the trees over warps, for rows that are too few or too wide to fill the GPU by themselves.
// `reach` notes each row's leaf in each tree, in any order. `total` then adds them in model order.

// All the warps of a thread block take the same ROWS strips, and different trees. Blocks that
// differ only in y take the same strips and different trees. `reached`, of shape
// (tree_count, row_count), gets the value or the number of each leaf reached, as trees.cuh says.
KERNEL(1024) reach(const u8* __restrict__ strips, i64 row_count, u32* __restrict__ reached,
                   const u8* __restrict__ records, const i64* __restrict__ record_starts,
                   u32 row_bytes, u32 tree_count, u32 set_unit) {
  const u32 warps = blockDim.x / WARP, lane = threadIdx.x % WARP, strip_bytes = WARP * row_bytes;
  const i64 first_strip = i64(blockIdx.x) * ROWS;
  RowCodes codes;
  UNROLL for (int r = 0; r < ROWS; r++) {
    const u8* strip = find_strip(strips, first_strip + r, row_count, row_bytes);
#if CODES_SHARED
    u8* const copy = (u8*)shared + r * strip_bytes;
    copy_quads(copy, strip, strip_bytes / sizeof(Quad), threadIdx.x, blockDim.x);
    codes[r] = shared_pointer<u8>(shared_address(copy + 4 * lane));
#else
    codes[r] = strip + 4 * lane;
#endif
  }
  __syncthreads();  // The strips are fully copied.

  const u32 first_tree = blockIdx.y * warps + threadIdx.x / WARP;
  NO_UNROLL for (u32 tree = first_tree; tree < tree_count; tree += gridDim.y * warps) {
    u32 leaves[ROWS];
    walk_tree(records + record_starts[tree], 0, set_unit, codes, leaves);
    UNROLL for (int r = 0; r < ROWS; r++) {
      const i64 row = (first_strip + r) * WARP + lane;
      if (row < row_count) reached[tree * row_count + row] = leaves[r];
    }
  }
}

// A term of an output's sum: value `k` of a tree's leaf.
struct alignas(8) Term { u32 tree, k; };

// Loads that a thread has in flight. Additions must wait for each other, but loads need not.
constexpr int AT_ONCE = 32;

// Continue `sum` with one output's terms for one row. They are the terms from starts[0] up to
// starts[1].
template <typename Sum, typename Value, typename Add>
FUNCTION Sum add_terms(Sum sum, const Term* terms, const i64* starts, Value value, Add add) {
  i64 at = starts[0];
  const i64 end = starts[1];
  NO_UNROLL for (; at + AT_ONCE <= end; at += AT_ONCE) {
    Sum values[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++) values[i] = value(terms[at + i]);
    UNROLL for (int i = 0; i < AT_ONCE; i++) sum = add(sum, values[i]);
  }
  for (; at < end; at++) sum = add(sum, value(terms[at]));
  return sum;
}

// `total` and `total_float64` have a thread for each row and output.
KERNEL(256) total(const u32* __restrict__ reached, i64 row_count, float* __restrict__ scores,
                  const Term* __restrict__ terms, const i64* __restrict__ term_starts,
                  u32 output_count, const float* __restrict__ leaf_values,
                  const float* __restrict__ base) {
  const i64 output = global_thread() / row_count, row = global_thread() % row_count;
  if (output >= output_count) return;
  scores[row * output_count + output] = add_terms(
      base[output], terms, term_starts + output,
      [=](Term t) { return leaf_value(reached[t.tree * row_count + row], t.k, leaf_values); },
      [](float a, float b) { return add_float32(a, b); });
}

// `reached` must hold leaf numbers, not values. The last four arguments are the fields of
// Float64Sum in silvic_ray/model/precision.py.
KERNEL(256) total_float64(const u32* __restrict__ reached, i64 row_count,
                          double* __restrict__ scores, const Term* __restrict__ terms,
                          const i64* __restrict__ term_starts, u32 output_count,
                          const double* __restrict__ start, const double* __restrict__ leaf_values,
                          double scale, const double* __restrict__ shift) {
  const i64 output = global_thread() / row_count, row = global_thread() % row_count;
  if (output >= output_count) return;
  const double sum = add_terms(
      start[output], terms, term_starts + output,
      [=](Term t) {
        return leaf_values[u64(reached[t.tree * row_count + row]) * LEAF_WIDTH + t.k];
      },
      [](double a, double b) { return a + b; });
  // The intrinsic keeps the product from being fused with the addition.
  scores[row * output_count + output] = __dmul_rn(sum, scale) + shift[output];
}
