// Walk one tree for ROWS rows at once. walk.cu and spread.cu share this.
//
// A split is one word with these fields, from the high bits to the low:
//
//   place of the code to test | 1 for a category set (only if SETS) | left child | rank field
//
// The rank field is the bitwise complement of the index of the split's cut. Adding a row's code to
// the word therefore carries into the child field exactly when the row goes right. The right child
// is the node after the left one. For a category set, the rank field instead locates a table that
// has one bit for each code.
//
// Loads from shared memory limit the walk's speed. So a leaf's word holds its value, and a row that
// has reached a leaf loads nothing more. Unless LEAVES_INLINE, the word holds the leaf's number in
// the forest in place of the value.
//
// The five bits of LEAF_MARK tell a leaf from a split. They are the bits of the place that select
// a row in the strip. Each thread adds its own row's offset separately, so in a split they are 0.
// A leaf's value is complemented, and rotated so that its top five exponent bits land on LEAF_MARK.
// Only a value below 2^121 in magnitude is stored this way. It has a 0 among those five bits, so
// its node has a 1 there.

typedef CODE_TYPE Code;
typedef NODE_TYPE Node;

constexpr Node RANK_MASK = (Node(1) << RANK_BITS) - 1;
constexpr Node CHILD_MASK = ((Node(1) << CHILD_BITS) - 1) << RANK_BITS;
constexpr Node SET_FLAG = Node(SETS) << (RANK_BITS + CHILD_BITS);
constexpr int PLACE_SHIFT = RANK_BITS + CHILD_BITS + SETS;
constexpr Node LEAF_MARK = Node(WARP - 1) << (PLACE_SHIFT + 2);
constexpr int NODE_BITS = 8 * sizeof(Node);

// A tree's record is a Header, which ends with the root, then the other nodes, then the sets.
// The root is always a split.
// A forest with one output and no sets reads only the Start of a Header, which takes one load.
struct alignas(8) Start { u32 record_bytes; Node root; };
struct Header { u32 output, sets; Start start; };
constexpr u32 ROOT_OFFSET = sizeof(Header) - sizeof(Node);

struct Tree {
  const u8* chunk;
  u32 nodes, sets, set_unit;  // The first two are offsets in the chunk.
};

struct Walker { Node node; u32 code; };

// Where a thread's rows have their first code.
typedef const u8* RowCodes[ROWS];

FUNCTION bool is_split(Node node) { return !(node & LEAF_MARK); }

FUNCTION u32 child_offset(const Tree tree, Node node) {
  if (sizeof(Node) == 4 && RANK_BITS == 8 && CHILD_BITS == 8)
    return index_by_byte(u32(node), 1, sizeof(Node), tree.nodes);
  return tree.nodes + u32((node & CHILD_MASK) >> (RANK_BITS - 2)) * u32(sizeof(Node) / 4);
}

// Move each row that is at a split to a child. Each condition guards only a load, so it needs no
// branch, and the rows' loads overlap.
template <bool AT_ROOT>
FUNCTION void descend(const Tree tree, Walker (&rows)[ROWS], const RowCodes& codes) {
  UNROLL for (int r = 0; r < ROWS; r++)
    if (AT_ROOT || is_split(rows[r].node))
      rows[r].code = *(const Code*)(codes[r] + u32(rows[r].node >> PLACE_SHIFT));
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
    if (AT_ROOT || is_split(row.node)) row.node = *(const Node*)(tree.chunk + at);
  }
}

// Walk the tree whose record is at `chunk + at`. `leaves` gets what each row's leaf holds.
// Returns the size of the record.
FUNCTION u32 walk_tree(const u8* chunk, u32 at, u32 set_unit, const RowCodes& codes,
                       u32 (&leaves)[ROWS]) {
  const Header& header = *(const Header*)(chunk + at);
  const Start start = header.start;
  const Tree tree = {chunk, at + ROOT_OFFSET, at + header.sets, set_unit};
  Walker rows[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) rows[r].node = start.root;
  descend<true>(tree, rows, codes);
  bool moving;
  NO_UNROLL do {  // Testing once for two descents halves the loop's overhead.
    descend<false>(tree, rows, codes);
    descend<false>(tree, rows, codes);
    moving = false;
    UNROLL for (int r = 0; r < ROWS; r++) moving |= is_split(rows[r].node);
  } while (moving);
  UNROLL for (int r = 0; r < ROWS; r++) {
    const Node leaf = rows[r].node;
    leaves[r] = ~u32(leaf >> LEAF_ROTATION | leaf << (NODE_BITS - LEAF_ROTATION) % NODE_BITS);
  }
  return start.record_bytes;
}

// Value `k` of a leaf, given what the leaf holds.
FUNCTION float leaf_value(u32 leaf, u32 k, const float* leaf_values) {
  return LEAVES_INLINE ? __uint_as_float(leaf) : leaf_values[u64(leaf) * LEAF_WIDTH + k];
}

// Strip number `strip`, or the last if there are not so many.
FUNCTION const u8* find_strip(const u8* strips, i64 strip, i64 row_count, u32 row_bytes) {
  return strips + min(strip, (row_count - 1) / WARP) * WARP * row_bytes;
}

// Do one thread's share of a copy that `threads` threads make together.
FUNCTION void copy_quads(void* target, const void* source, u32 quads, u32 thread, u32 threads) {
  NO_UNROLL for (u32 i = thread; i < quads; i += threads)
    ((Quad*)target)[i] = ((const Quad*)source)[i];
}
