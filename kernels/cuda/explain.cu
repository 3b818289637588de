// SHAP values, with a thread for each row. silvic_ray/devices/quadrature.py gives the method and
// its terms. Every thread visits every node in the same order, so no thread waits for another.
//
// A visit to a split has up to three *moves*: ENTER, TURN from its left child to its right, and
// LEAVE. If a child is a leaf, the move that reaches it also does the split's next move.

typedef CODE_TYPE Code;

constexpr u32 MOST_POINTS = 8;  // A tree with more is visited again for the rest.
enum Kind : u32 { ENTER, TURN, LEAVE };
// A row's state at an edge. It is also the index of the factor, and of the weight if any.
enum State : u32 { FOLLOWS, STRAYS, STRAYED };

struct Edge { float factors[3], weights[2]; };
struct Cell { Edge left, right; };

// `left_leaf` or `right_leaf` is -1 if that child is a split. `earlier_depth` is the depth of the
// earlier edge's split, or -1 if there is none.
// A code goes right if it is over `test`. If `test` is negative, ~test is where its bit set starts.
struct alignas(16) Move { u32 depth_and_kind, split, feature; i32 right_leaf; };
struct alignas(16) Entry { u32 place; i32 test, earlier_depth, left_leaf; };
struct Tree { i64 first_move, end_move, first_cell, point_count, first_leaf, output; };

// What is saved for a split while its subtrees are visited. In the left subtree, `held` is the
// split's product. In the right, `held` is the left child's total, and `share` is what the left
// edge adds to the contribution.
struct Frame { float held[MOST_POINTS], share; u32 state; };

struct Visit {
  const Move* moves;
  const Entry* entries;
  u32 move_count, point_count;
  const Cell* cells;
  const float* leaf_values;
  const u8 *codes, *sets;
  float* contributions;
  i64 feature_stride;
};

template <int POINTS>
FUNCTION void go_down(float (&product)[POINTS], const Edge* edge, u32 state) {
  UNROLL for (int p = 0; p < POINTS; p++) product[p] *= edge[2 * p].factors[state];
}

template <int POINTS>
FUNCTION void reach_leaf(float (&product)[POINTS], const Visit& visit, i32 leaf) {
  const float value = visit.leaf_values[i64(leaf) * LEAF_WIDTH];
  UNROLL for (int p = 0; p < POINTS; p++) product[p] *= value;
}

template <int POINTS>
FUNCTION float share_of(const float (&total)[POINTS], const Edge* edge, u32 state) {
  const float* weights = edge->weights + (state == STRAYS);
  float share = 0;
  UNROLL for (int p = 0; p < POINTS; p++)
    share = fmaf(total[p], weights[p * sizeof(Cell) / sizeof(float)], share);
  return state == STRAYED ? 0 : share;
}

FUNCTION u32 left_state(const Visit& visit, const Entry entry, const Frame* frames) {
  const u32 code = *(const Code*)(visit.codes + entry.place);
  const bool right =
      entry.test >= 0 ? code > u32(entry.test) : visit.sets[~entry.test + code / 8] >> code % 8 & 1;
  if (entry.earlier_depth >= 0 && frames[entry.earlier_depth].state != FOLLOWS) return STRAYED;
  return right ? STRAYS : FOLLOWS;
}

template <int POINTS>
FUNCTION void visit_tree(const Visit& visit, Frame* frames) {
  float top[POINTS];  // A product on the way down, and a total on the way up.
  UNROLL for (int p = 0; p < POINTS; p++) top[p] = 1;
  NO_UNROLL for (u32 at = 0; at < visit.move_count; at++) {
    const Move move = visit.moves[at];
    const u32 kind = move.depth_and_kind % 4;
    const Cell* cells = visit.cells + u64(move.split) * visit.point_count;
    Frame& frame = frames[move.depth_and_kind / 4];
    float held[POINTS], share;
    u32 state;
    const auto save_frame = [&] {
      UNROLL for (int p = 0; p < POINTS; p++) frame.held[p] = held[p];
      frame.state = state;
    };
    if (kind == ENTER) {
      const Entry entry = visit.entries[move.split];
      state = left_state(visit, entry, frames);
      UNROLL for (int p = 0; p < POINTS; p++) held[p] = top[p];
      go_down(top, &cells->left, state);
      if (entry.left_leaf < 0) {
        save_frame();
        continue;
      }
      reach_leaf(top, visit, entry.left_leaf);
    } else {
      UNROLL for (int p = 0; p < POINTS; p++) held[p] = frame.held[p];
      state = frame.state;
    }
    if (kind == LEAVE) {
      share = frame.share;
    } else {
      share = share_of(top, &cells->left, state);
      state = state == STRAYED ? STRAYED : state ^ 1;
      UNROLL for (int p = 0; p < POINTS; p++) {
        const float total = top[p];
        top[p] = held[p];
        held[p] = total;
      }
      go_down(top, &cells->right, state);
      if (move.right_leaf < 0) {
        save_frame();
        frame.share = share;
        continue;
      }
      reach_leaf(top, visit, move.right_leaf);
    }
    // Only this thread adds here, so the order is fixed. The addition is atomic only so that the
    // thread need not wait for it.
    share += share_of(top, &cells->right, state);
    atomicAdd(visit.contributions + move.feature * visit.feature_stride, share);
    UNROLL for (int p = 0; p < POINTS; p++) top[p] += held[p];
  }
}

template <int POINTS = MOST_POINTS>
FUNCTION void visit_for_points(const Visit& visit, Frame* frames, i64 points) {
  if (points >= POINTS) visit_tree<POINTS>(visit, frames);
  else if constexpr (POINTS > 1) visit_for_points<POINTS - 1>(visit, frames, points);
}

// Adds to `contributions`, of shape (outputs, columns, row_count). Unless LOCAL_DEPTH is set,
// `deep_frames` has shape (row_count, depth).
KERNEL(1024) explain(const u8* __restrict__ strips, i64 row_count, float* contributions,
                     Frame* deep_frames, const Cell* __restrict__ cells,
                     const Tree* __restrict__ trees, const Move* __restrict__ moves,
                     const Entry* __restrict__ entries, const u8* __restrict__ sets,
                     const float* __restrict__ leaf_values, u32 row_bytes, u32 tree_count,
                     u32 columns, u32 depth) {
  const i64 row = global_thread();
  if (row >= row_count) return;
#if LOCAL_DEPTH
  Frame frames[LOCAL_DEPTH];
#else
  Frame* const frames = deep_frames + row * depth;
#endif
  const u8* codes = strips + row / WARP * WARP * row_bytes + row % WARP * 4;
  NO_UNROLL for (u32 t = 0; t < tree_count; t++) {
    const Tree tree = trees[t];
    NO_UNROLL for (u32 k = 0; k < LEAF_WIDTH; k++)
      NO_UNROLL for (i64 point = 0; point < tree.point_count; point += MOST_POINTS) {
        const Visit visit = {moves + tree.first_move,
                             entries + (tree.first_leaf - t),
                             u32(tree.end_move - tree.first_move),
                             u32(tree.point_count),
                             cells + tree.first_cell + point,
                             leaf_values + tree.first_leaf * LEAF_WIDTH + k,
                             codes,
                             sets,
                             contributions + (tree.output + k) * columns * row_count + row,
                             row_count};
        visit_for_points(visit, frames, tree.point_count - point);
      }
  }
}
