// Raw scores of a forest. Each thread encodes ROWS rows, then walks every tree for them.
//
// Encode. A plane has a sorted list of cuts on one feature. A value's code in that plane is the
// number of cuts below the value. Floats are compared as integers that sort in the same order. The
// words that hold one row's codes lie LINE_BYTES apart, so that each thread of a warp has a memory
// bank to itself.
//
// Walk. A split is one word with these fields, from the high bits to the low:
//
//   offset of the code to test | 1 for a category set (only if SETS) | left child | rank field
//
// The rank field is the bitwise complement of the index of the split's cut. Adding a row's code to
// the word therefore carries into the child field exactly when the row goes right. The right child
// is the node after the left one. For a category set, the rank field instead locates a table that
// has one bit for each code.
//
// Loads from shared memory limit the walk's speed. So a leaf's word holds its value, and a row that
// has reached a leaf loads nothing more. Unless LEAVES_INLINE, the word holds an index into
// `leaf_values` in place of the value.
//
// The five bits of LEAF_MARK tell a leaf from a split. In a split they are 0: they are the bits of
// the offset that would select the thread, whose part of the address is added separately. A leaf's
// value is complemented, and rotated so that its top five exponent bits land on LEAF_MARK. Only a
// value below 2^121 is stored so. One of those bits is 0 in such a value, and so 1 in its node.
//
// Add. One thread makes all of a row's additions, in the order of the tree records.
//
// Nothing here checks bounds. silvic_ray/devices/cuda makes the tables and most constants.
// prelude.cuh defines the macros, which tests replace to compile this file for the host.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;
typedef CODE_TYPE Code;
typedef NODE_TYPE Node;

#if CODES_SHARED
#define CODE_SPACE SHARED
#else
#define CODE_SPACE GLOBAL
#endif
#if TREES_SHARED
#define TREE_SPACE SHARED
#else
#define TREE_SPACE GLOBAL
#endif

constexpr u32 WARP = 32, LINE_BYTES = 4 * WARP, CODES_PER_WORD = 4 / sizeof(Code);
constexpr Node RANK_MASK = (Node(1) << RANK_BITS) - 1;
constexpr Node CHILD_MASK = ((Node(1) << CHILD_BITS) - 1) << RANK_BITS;
constexpr Node SET_FLAG = Node(SETS) << (RANK_BITS + CHILD_BITS);
constexpr int PLACE_SHIFT = RANK_BITS + CHILD_BITS + SETS;
constexpr Node LEAF_MARK = Node(WARP - 1) << (PLACE_SHIFT + 2);
constexpr int NODE_BITS = 8 * sizeof(Node);
// How many of a row's sums are kept in registers. Wider leaves are added straight to the scores.
constexpr int HELD = LEAF_WIDTH <= 16 ? LEAF_WIDTH : 0;

struct alignas(16) Quad { u32 words[4]; };
struct Column { i64 start, stride, item_bytes; };
struct Plane {
  i64 zero_band64;
  i32 zero_band32, feature, column, search_depth, missing_code, first_cut, first_class;
};
// A tree's record is a Header, then the rest of its nodes, then its sets. The root is a split.
// A forest with one output and no sets reads only the Start of a Header, which takes one load.
struct alignas(8) Start { u32 record_bytes; Node root; };
struct Header { u32 output, sets; Start start; };
constexpr u32 ROOT_OFFSET = sizeof(Header) - sizeof(Node);

struct Rows {
  GLOBAL const u8* values;
  GLOBAL const Column* columns;  // Null for a matrix; the next three fields describe that.
  i64 feature_stride, row_stride, item_bytes;
};

// Key is i32 if all values are float32, and otherwise i64. Cuts are in breadth-first order from 1.
template <typename Key>
FUNCTION void encode(const Rows rows, const i64 (&row)[ROWS], GLOBAL const Plane* planes,
                     u32 plane_count, GLOBAL const Key* cuts, GLOBAL const u32* classes,
                     CODE_SPACE u8* const (&codes)[ROWS]) {
  constexpr bool NARROW = sizeof(Key) == 4;
  constexpr Key MAGNITUDE = Key(NARROW ? 0x7fffffff : 0x7fffffffffffffff);
  constexpr Key INFINITE = Key(NARROW ? 0x7f800000 : 0x7ff0000000000000);
  // A group's searches take the same number of steps, so their loads can overlap.
  NO_UNROLL for (u32 first = 0; first < plane_count; first += GROUP) {
    GLOBAL const Plane* group = planes + first;
    Key key[GROUP][ROWS];
    u32 at[GROUP][ROWS], first_cut[GROUP];
    UNROLL for (int p = 0; p < GROUP; p++) {
      Column column = {group[p].feature * rows.feature_stride, rows.row_stride, rows.item_bytes};
      if (rows.columns) column = rows.columns[group[p].column];
      first_cut[p] = group[p].first_cut;
      UNROLL for (int r = 0; r < ROWS; r++) {
        GLOBAL const u8* value = rows.values + column.start + row[r] * column.stride;
        if (NARROW) key[p][r] = *(GLOBAL const i32*)value;
        else if (column.item_bytes == 4) key[p][r] = Key(widen_bits(*(GLOBAL const i32*)value));
        else key[p][r] = *(GLOBAL const Key*)value;
      }
    }
    u32 missing = 0;
    UNROLL for (int p = 0; p < GROUP; p++) {
      const Key zero_band = NARROW ? Key(group[p].zero_band32) : Key(group[p].zero_band64);
      UNROLL for (int r = 0; r < ROWS; r++) {
        const Key size = key[p][r] & MAGNITUDE;
        missing |= u32(size > INFINITE || size <= zero_band) << (p * ROWS + r);
        key[p][r] = key[p][r] < 0 ? -size : size;
        at[p][r] = 1;
      }
    }
    const int search_depth = group->search_depth;
    NO_UNROLL for (int depth = 0; depth < search_depth; depth++)
      UNROLL for (int p = 0; p < GROUP; p++)
        UNROLL for (int r = 0; r < ROWS; r++)
          at[p][r] = 2 * at[p][r] + (cuts[first_cut[p] + at[p][r]] < key[p][r]);
    UNROLL for (int p = 0; p < GROUP; p++) {
      const u32 place = (first / CODES_PER_WORD + p / CODES_PER_WORD) * LINE_BYTES;
      UNROLL for (int r = 0; r < ROWS; r++) {
        u32 code = at[p][r] - (1u << search_depth);
        // Test for missing first: NaN sorts above the padding, so it would index past the classes.
        if (missing >> (p * ROWS + r) & 1) code = group[p].missing_code;
        else if (SETS && group[p].first_class >= 0) code = classes[group[p].first_class + code];
        ((CODE_SPACE Code*)(codes[r] + place))[p % CODES_PER_WORD] = Code(code);
      }
    }
  }
}

struct Tree {
  TREE_SPACE const u8* chunk;
  u32 nodes, sets, set_unit;  // The first two are offsets in the chunk.
};

struct Walker { Node node; u32 code; };

FUNCTION bool is_split(Node node) { return !(node & LEAF_MARK); }

FUNCTION u32 leaf_bits(Node leaf) {
  return ~u32(leaf >> LEAF_ROTATION | leaf << (NODE_BITS - LEAF_ROTATION) % NODE_BITS);
}

FUNCTION u32 child_offset(const Tree tree, Node node) {
  if (sizeof(Node) == 4 && RANK_BITS == 8 && CHILD_BITS == 8)
    return index_by_second_byte(u32(node), tree.nodes);
  return tree.nodes + u32((node & CHILD_MASK) >> (RANK_BITS - 2)) * u32(sizeof(Node) / 4);
}

// Move each row that is at a split to a child. Each condition guards only a load, so it needs no
// branch, and the rows' loads overlap.
template <bool AT_ROOT>
FUNCTION void descend(const Tree tree, Walker (&rows)[ROWS], CODE_SPACE u8* const (&codes)[ROWS]) {
  UNROLL for (int r = 0; r < ROWS; r++)
    if (AT_ROOT || is_split(rows[r].node))
      rows[r].code = *(CODE_SPACE const Code*)(codes[r] + u32(rows[r].node >> PLACE_SHIFT));
  UNROLL for (int r = 0; SETS && r < ROWS; r++) {
    Walker& row = rows[r];
    const bool at_set = (row.node & (LEAF_MARK | SET_FLAG)) == SET_FLAG;
    const u32 at = eager(tree.sets + u32(row.node & RANK_MASK) * tree.set_unit + row.code / 8);
    const u32 bits = at_set ? tree.chunk[at] : at;
    const u32 carry = eager((bits >> row.code % 8 & 1) << RANK_BITS);
    if (at_set) row.code = carry;
  }
  UNROLL for (int r = 0; r < ROWS; r++) {
    Walker& row = rows[r];
    const u32 at = eager(child_offset(tree, row.node + row.code));
    if (AT_ROOT || is_split(row.node)) row.node = *(TREE_SPACE const Node*)(tree.chunk + at);
  }
}

FUNCTION void walk(const Tree tree, Walker (&rows)[ROWS], CODE_SPACE u8* const (&codes)[ROWS]) {
  descend<true>(tree, rows, codes);
  bool moving;
  NO_UNROLL do {  // Testing once for two descents halves the loop's overhead.
    descend<false>(tree, rows, codes);
    descend<false>(tree, rows, codes);
    moving = false;
    UNROLL for (int r = 0; r < ROWS; r++) moving |= is_split(rows[r].node);
  } while (moving);
}

// `scores` has shape (row_count, output_count). Chunk c is the Quads of `records` from
// chunk_starts[c] up to chunk_starts[c + 1]. Unless CODES_SHARED, `scratch` holds each thread
// block's codes.
KERNEL score(BUFFER(const u8, values), BUFFER(const Column, columns), i64 feature_stride,
             i64 row_stride, i64 item_bytes, i64 row_count, BUFFER(float, scores),
             BUFFER(u8, scratch), BUFFER(const Plane, planes), BUFFER(const i32, cuts32),
             BUFFER(const i64, cuts64), BUFFER(const u32, classes), BUFFER(const Quad, records),
             BUFFER(const i64, chunk_starts), BUFFER(const float, leaf_values),
             BUFFER(const float, base), u32 plane_count, u32 chunk_count, u32 chunk_bytes,
             u32 set_unit, u32 output_count) {
  SHARED_ARRAY(Quad, shared);
  const u32 thread = THREAD_INDEX, threads = THREAD_COUNT, code_bytes = plane_count * sizeof(Code);
#if CODES_SHARED
  SHARED u8* const block_codes = (SHARED u8*)shared + chunk_bytes;
#else
  GLOBAL u8* const block_codes = scratch + u64(BLOCK_INDEX) * threads * ROWS * code_bytes;
#endif
  CODE_SPACE u8* codes[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++)
    codes[r] = block_codes + ((thread / WARP * ROWS + r) * WARP * code_bytes + thread % WARP * 4);

  const i64 block_rows = threads * ROWS;
  for (i64 first = BLOCK_INDEX * block_rows; first < row_count; first += BLOCK_COUNT * block_rows) {
    // Threads past the end must reach each barrier, so they score the last row and store nothing.
    i64 row[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
      row[r] = first + r * threads + thread;
      if (row[r] >= row_count) row[r] = row_count - 1;
    }
    const Rows rows = {values, columns, feature_stride, row_stride, item_bytes};
    if (item_bytes == 4) encode(rows, row, planes, plane_count, cuts32, classes, codes);
    else encode(rows, row, planes, plane_count, cuts64, classes, codes);

    GLOBAL float* out[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
      out[r] = first + r * threads + thread < row_count ? scores + row[r] * output_count : nullptr;
      NO_UNROLL for (u32 k = 0; out[r] && k < output_count; k++) out[r][k] = base[k];
    }
    // `sums` keeps the totals of HELD outputs in registers, starting at output number `output`.
    // They are written to memory when a tree adds to different outputs, and at the end.
    u32 output = 0;
    float sums[ROWS][HELD ? HELD : 1];
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int k = 0; k < HELD; k++) sums[r][k] = base[k];

    NO_UNROLL for (u32 c = 0; c < chunk_count; c++) {
      GLOBAL const Quad* source = records + chunk_starts[c];
      const u32 quads = u32(chunk_starts[c + 1] - chunk_starts[c]);
#if TREES_SHARED
      BARRIER();  // No thread is still walking the last chunk.
      for (u32 i = thread; i < quads; i += threads) shared[i] = source[i];
      BARRIER();  // The chunk is whole. Codes need no barrier: only their own thread reads them.
      SHARED const u8* chunk = (SHARED const u8*)shared;
#else
      GLOBAL const u8* chunk = (GLOBAL const u8*)source;
#endif
      NO_UNROLL for (u32 at = 0; at < quads * u32(sizeof(Quad));) {
        TREE_SPACE const Header& header = *(TREE_SPACE const Header*)(chunk + at);
        const Start start = header.start;
        const Tree tree = {chunk, at + ROOT_OFFSET, at + header.sets, set_unit};
        at += start.record_bytes;
        if (OUTPUT_VARIES && header.output != output) {
          UNROLL for (int r = 0; r < ROWS; r++) {
            if (!out[r]) continue;
            UNROLL for (int k = 0; k < HELD; k++) out[r][output + k] = sums[r][k];
            UNROLL for (int k = 0; k < HELD; k++) sums[r][k] = out[r][header.output + k];
          }
          output = header.output;
        }
        Walker walkers[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++) walkers[r].node = start.root;
        walk(tree, walkers, codes);
        UNROLL for (int r = 0; r < ROWS; r++) {
          const u32 leaf = leaf_bits(walkers[r].node);
#if LEAVES_INLINE
          sums[r][0] = add_float32(sums[r][0], float_of_bits(leaf));
#else
          GLOBAL const float* vector = leaf_values + u64(leaf) * LEAF_WIDTH;
          UNROLL for (int k = 0; k < HELD; k++) sums[r][k] = add_float32(sums[r][k], vector[k]);
          NO_UNROLL for (int k = HELD; out[r] && k < LEAF_WIDTH; k++)
            out[r][output + k] = add_float32(out[r][output + k], vector[k]);
#endif
        }
      }
    }
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int k = 0; k < HELD; k++)
        if (out[r]) out[r][output + k] = sums[r][k];
  }
}
