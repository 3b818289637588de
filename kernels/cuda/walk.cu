// Raw scores, with each thread taking ROWS rows through every tree. A thread adds up its own
// rows' leaf values, in the order of the tree records.

// How many of a row's sums are kept in registers. Wider leaves are added straight to the scores.
constexpr int HELD = LEAF_WIDTH <= 16 ? LEAF_WIDTH : 0;

// `scores` has shape (row_count, output_count). Chunk c is the Quads of `records` from
// chunk_starts[c] up to chunk_starts[c + 1]. Shared memory holds a chunk, then the strips.
KERNEL(1024) walk(const u8* __restrict__ strips, i64 row_count, float* __restrict__ scores,
                  const Quad* __restrict__ records, const i64* __restrict__ chunk_starts,
                  const float* __restrict__ leaf_values, const float* __restrict__ base,
                  u32 row_bytes, u32 chunk_count, u32 chunk_bytes, u32 set_unit,
                  u32 output_count) {
  const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, strip_bytes = WARP * row_bytes;
  RowCodes codes;
  // Threads past the end must reach each barrier, so they score some row and store nothing.
  float* out[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) {
    const i64 strip = global_thread() / WARP * ROWS + r, row = strip * WARP + lane;
    u8* const copy = (u8*)shared + (chunk_bytes + (warp * ROWS + r) * strip_bytes);
    const u8* source = find_strip(strips, strip, row_count, row_bytes);
    copy_quads(copy, source, strip_bytes / sizeof(Quad), lane, WARP);
    codes[r] = shared_pointer<u8>(shared_address(copy + 4 * lane));
    out[r] = row < row_count ? scores + row * output_count : nullptr;
    NO_UNROLL for (u32 k = 0; out[r] && k < output_count; k++) out[r][k] = base[k];
  }
  __syncwarp();  // Only this warp reads its strips.

  // `sums` keeps the totals of HELD outputs in registers, starting at output number `output`.
  // They are written to memory when a tree adds to different outputs, and at the end.
  u32 output = 0;
  float sums[ROWS][HELD ? HELD : 1];
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int k = 0; k < HELD; k++) sums[r][k] = base[k];

  NO_UNROLL for (u32 c = 0; c < chunk_count; c++) {
    const Quad* source = records + chunk_starts[c];
    const u32 quads = u32(chunk_starts[c + 1] - chunk_starts[c]);
#if TREES_SHARED
    __syncthreads();  // No thread is still walking the last chunk.
    copy_quads(shared, source, quads, threadIdx.x, blockDim.x);
    __syncthreads();  // The chunk is fully copied.
    const u8* chunk = shared_pointer<u8>(0);
    const u32 first = shared_address(shared);
#else
    const u8* chunk = (const u8*)source;
    const u32 first = 0;
#endif
    NO_UNROLL for (u32 at = first; at < first + quads * u32(sizeof(Quad));) {
      const Header& header = *(const Header*)(chunk + at);
      if (OUTPUT_VARIES && header.output != output) {
        UNROLL for (int r = 0; r < ROWS; r++) {
          if (!out[r]) continue;
          UNROLL for (int k = 0; k < HELD; k++) out[r][output + k] = sums[r][k];
          UNROLL for (int k = 0; k < HELD; k++) sums[r][k] = out[r][header.output + k];
        }
        output = header.output;
      }
      u32 leaves[ROWS];
      at += walk_tree(chunk, at, set_unit, codes, leaves);
      UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int k = 0; k < HELD; k++)
          sums[r][k] = add_float32(sums[r][k], leaf_value(leaves[r], k, leaf_values));
        NO_UNROLL for (int k = HELD; out[r] && k < LEAF_WIDTH; k++) {
          float& sum = out[r][output + k];
          sum = add_float32(sum, leaf_value(leaves[r], k, leaf_values));
        }
      }
    }
  }
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int k = 0; k < HELD; k++)
      if (out[r]) out[r][output + k] = sums[r][k];
}
