// Turn feature values into codes. A warp takes WARP rows and WARP planes.
//
// A plane has a sorted list of cuts on one feature. A value's code in that plane is the number of
// cuts below the value. Floats are compared as keys: integers that sort in the same order.

typedef CODE_TYPE Code;
constexpr u32 CODES_PER_WORD = 4 / sizeof(Code);

struct Column { i64 start, stride, item_bytes; };
struct alignas(16) Plane {
  i32 zero_band;  // Float32 bits. Values up to this magnitude are missing; negative for none.
  i32 missing_code, first_cut, first_class, search_depth, feature, column;
};

struct Rows {
  const u8* values;
  const Column* columns;  // Null if the input is a matrix, which the next three fields describe.
  i64 feature_stride, row_stride, item_bytes, first, count;
  bool row_major;

  FUNCTION Column column(const Plane& plane) const {
    if (columns) return columns[plane.column];
    return {plane.feature * feature_stride, row_stride, item_bytes};
  }
};

// Convert a float32's bits to the bits of the same value in a float as wide as Key.
template <typename Key>
FUNCTION Key bits_as(i32 bits) {
  return sizeof(Key) == 4 ? Key(bits) : Key(__double_as_longlong(widen(__int_as_float(bits))));
}

// Rows past the end repeat the last, so that every code of a strip is valid.
template <typename Key>
FUNCTION Key read_bits(const Rows rows, const Column column, i64 row) {
  row = rows.first + min(row, rows.count - 1);
  const u8* value = rows.values + column.start + row * column.stride;
  if (sizeof(Key) == 4 || column.item_bytes == 4) return bits_as<Key>(*(const i32*)value);
  return *(const Key*)value;
}

// The codes of one row in GROUP planes. Their searches take the same number of steps, so their
// loads can overlap. Each plane's cuts are in breadth-first order from 1.
template <typename Key>
FUNCTION void search(const Plane* group, const Key (&bits)[GROUP], const Key* cuts,
                     const u32* classes, u32 (&codes)[GROUP]) {
  constexpr Key MAGNITUDE = Key(sizeof(Key) == 4 ? 0x7fffffff : 0x7fffffffffffffff);
  constexpr Key INFINITE = Key(sizeof(Key) == 4 ? 0x7f800000 : 0x7ff0000000000000);
  Plane planes[GROUP];
  Key key[GROUP];
  u32 at[GROUP], to_right[GROUP];
  UNROLL for (int p = 0; p < GROUP; p++) {
    planes[p] = group[p];
    key[p] = bits[p] < 0 ? -(bits[p] & MAGNITUDE) : bits[p];
    at[p] = planes[p].first_cut + 1;
    to_right[p] = eager(1 - planes[p].first_cut);
  }
  const int search_depth = planes[0].search_depth;
  NO_UNROLL for (int depth = 0; depth < search_depth; depth++)
    UNROLL for (int p = 0; p < GROUP; p++)
      at[p] = 2 * at[p] + (cuts[at[p]] < key[p] ? to_right[p] : -planes[p].first_cut);
  UNROLL for (int p = 0; p < GROUP; p++) {
    const Key magnitude = bits[p] & MAGNITUDE;
    codes[p] = at[p] - planes[p].first_cut - (1u << search_depth);
    // Test for missing first. NaN sorts above the infinities that pad the cuts, so its code would
    // index past the classes.
    if (magnitude > INFINITE || magnitude <= bits_as<Key>(planes[p].zero_band))
      codes[p] = planes[p].missing_code;
    else if (planes[p].first_class >= 0) codes[p] = classes[planes[p].first_class + codes[p]];
  }
}

// Key is i32 if all values are float32, and otherwise i64.
template <typename Key>
FUNCTION void encode_rows(const Rows rows, const Plane* planes, u32 plane_count, const Key* cuts,
                          const u32* classes, u32* strips) {
  // Neighbouring thread blocks take the same rows, so they reuse each other's cached input.
  const u32 parts = (plane_count + WARP - 1) / WARP, first_plane = blockIdx.x % parts * WARP;
  const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const i64 strip = i64(blockIdx.x / parts) * (blockDim.x / WARP) + warp;
  if (strip * WARP >= rows.count) return;

  // Neighbouring threads should read neighbouring values. In row-major input those belong to one
  // row, so they pass through shared memory to that row's thread. The padding avoids bank
  // conflicts.
  Key (*passed)[WARP + 1] = (Key (*)[WARP + 1])shared + warp * WARP;
  if (rows.row_major) {
    const Column column = rows.column(planes[min(first_plane + lane, plane_count - 1)]);
    _Pragma("unroll 16") for (u32 r = 0; r < WARP; r++)
      passed[lane][r] = read_bits<Key>(rows, column, strip * WARP + r);
    __syncwarp();
  }

  u32* const words = strips + strip * (plane_count / CODES_PER_WORD) * WARP + lane;
  const u32 end_plane = min(first_plane + WARP, plane_count);
  NO_UNROLL for (u32 first = first_plane; first < end_plane; first += GROUP) {
    Key bits[GROUP];
    if (rows.row_major) {
      UNROLL for (int p = 0; p < GROUP; p++) bits[p] = passed[first % WARP + p][lane];
    } else {
      UNROLL for (int p = 0; p < GROUP; p++)
        bits[p] = read_bits<Key>(rows, rows.column(planes[first + p]), strip * WARP + lane);
    }
    u32 codes[GROUP], packed[GROUP / CODES_PER_WORD] = {};
    search(planes + first, bits, cuts, classes, codes);
    UNROLL for (int p = 0; p < GROUP; p++)
      packed[p / CODES_PER_WORD] |= codes[p] << p % CODES_PER_WORD * 8 * sizeof(Code);
    UNROLL for (int w = 0; w < GROUP / CODES_PER_WORD; w++)
      words[(first / CODES_PER_WORD + w) * WARP] = packed[w];
  }
}

KERNEL(1024) encode(const u8* __restrict__ values, const Column* __restrict__ columns,
                    i64 feature_stride, i64 row_stride, i64 item_bytes, i64 row_major,
                    i64 first_row, i64 row_count, u32* __restrict__ strips, i64 plane_count,
                    const Plane* __restrict__ planes, const i32* __restrict__ cuts32,
                    const i64* __restrict__ cuts64, const u32* __restrict__ classes) {
  const Rows rows = {values,     columns,   feature_stride, row_stride,
                     item_bytes, first_row, row_count,      row_major != 0};
  if (item_bytes == 4) encode_rows(rows, planes, plane_count, cuts32, classes, strips);
  else encode_rows(rows, planes, plane_count, cuts64, classes, strips);
}
