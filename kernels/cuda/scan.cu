// Raw scores, with one bit for each row. The work is the same however deep a row goes.
//
// A thread block takes BLOCK_ROWS rows. A *mask* has one bit for each of them, and a *team* of
// LANES threads holds one in its registers. Each team takes one tree, and tests all of its splits.
//
// Test. A code has a high and a low half, of four bits each. For each plane, shared memory has the
// masks of `high >= n` for n from 0 to 16, and then of `low >= n` for n from 1 to 15. The mask of
// `code >= 16 * h + l` is the majority of `high >= h`, `high >= h + 1` and `low >= l`.
//
// Follow. A tree is cut into *chains*, each of which runs down to a leaf. Each split is one *step*
// of a chain: some rows stay on the chain, and the others take the *exit*. If the exit leads to a
// split, those rows are pushed on a stack, and a later chain pops them. The last exit that a row
// takes therefore fixes its leaf. That step's number is kept in EXIT_BITS masks, one for each bit.
//
// Add. The numbers are transposed to a byte for each row. After a barrier, one thread for every
// four rows looks up their values and adds them, tree by tree in model order.

constexpr u32 MASK_BYTES = LANES * sizeof(Quad), MASK_WORDS = MASK_BYTES / 4;
constexpr u32 BLOCK_ROWS = 8 * MASK_BYTES, TEAMS = WARP / LANES, EXITS = 1 << EXIT_BITS;
constexpr u32 PLANE_MASKS = 32, LOW_MASKS_AFTER = 16, STEPS_AT_ONCE = 8, TESTS_AT_ONCE = 4;

// A warp's shared memory. `slots` holds its teams' stacks, and is then reused for the rows' exits.
struct Room {
  Quad slots[8][WARP];
  float values[TEAMS][EXITS];
};

// Two steps. A step's first word has the numbers of two masks, in 16 bits each. Its second has the
// third mask's number, a byte for the slot to pop and seven bits for the slot to push. Each slot is
// stored as 4 times its number (from 1), or 0 for none. The top bit is set if the exit is on the
// left.
typedef Quad StepPair;

// Any bitwise function of three words, in one instruction. TABLE is that function applied to the
// constants A, B and C. Without this, the compiler takes a third more instructions.
constexpr u32 A = 0xf0, B = 0xcc, C = 0xaa;
template <u32 TABLE>
FUNCTION u32 logic(u32 a, u32 b, u32 c) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(result) : "r"(a), "r"(b), "r"(c), "n"(TABLE & 0xff));
  return result;
}

FUNCTION u32 choose(u32 mask, u32 where_set, u32 elsewhere) {
  return logic<(A & B) | (~A & C)>(mask, where_set, elsewhere);
}

// Within each run of COUNT bits, bit i of word j becomes bit j of word i.
template <u32 COUNT, u32 DISTANCE = COUNT / 2>
FUNCTION void transpose(u32 (&words)[COUNT]) {
  constexpr u32 LOW = 0xffffffff / ((1 << DISTANCE) + 1);
  UNROLL for (u32 i = 0; i < COUNT; i++) {
    if (i & DISTANCE) continue;
    const u32 first = words[i], second = words[i + DISTANCE];
    words[i] = choose(LOW, first, second << DISTANCE);
    words[i + DISTANCE] = choose(LOW, first >> DISTANCE, second);
  }
  if constexpr (DISTANCE > 1) transpose<COUNT, DISTANCE / 2>(words);
}

// Which of 32 numbers are `least` or more. bits[i] holds bit i of each.
FUNCTION u32 at_least(const u32* bits, u32 least) {
  u32 mask = ~0u;
  UNROLL for (int i = 0; i < 4; i++) mask = least >> i & 1 ? mask & bits[i] : mask | bits[i];
  return least < 16 ? mask : 0;
}

// A thread turns one line of a strip, which is four planes of 32 rows, into one word of each mask.
FUNCTION void make_masks(const u8* strips, i64 row_count, u32 row_bytes) {
  for (u32 task = threadIdx.x; task < row_bytes / 4 * MASK_WORDS; task += blockDim.x) {
    const u32 line = task / MASK_WORDS, word = task % MASK_WORDS;
    const i64 strip = min(i64(blockIdx.x) * MASK_WORDS + word, (row_count - 1) / WARP);
    const Quad* source = (const Quad*)(strips + strip * WARP * row_bytes + line * 4 * WARP);
    u32 bits[32];
    UNROLL for (int q = 0; q < 8; q++) {
      const Quad quad = source[q];
      UNROLL for (int w = 0; w < 4; w++) bits[4 * q + w] = quad.words[w];
    }
    transpose(bits);
    UNROLL for (int p = 0; p < 4; p++) {
      u32* const masks = (u32*)shared + (4 * line + p) * PLANE_MASKS * MASK_WORDS + word;
      UNROLL for (u32 n = 0; n <= 16; n++) masks[n * MASK_WORDS] = at_least(bits + 8 * p + 4, n);
      UNROLL for (u32 n = 1; n < 16; n++)
        masks[(LOW_MASKS_AFTER + n) * MASK_WORDS] = at_least(bits + 8 * p, n);
    }
  }
}

// The rows that would go right if they came to a step. `mask_zero` is the address of the thread's
// part of mask 0.
FUNCTION Quad test(u32 first, u32 second, u32 mask_zero) {
  const Quad a = *shared_pointer<Quad>(__dp2a_lo(first, MASK_BYTES, mask_zero));
  const Quad b = *shared_pointer<Quad>(__dp2a_lo(first, MASK_BYTES << 8, mask_zero));
  const Quad c = *shared_pointer<Quad>(__dp2a_lo(second, MASK_BYTES, mask_zero));
  Quad right;
  UNROLL for (int w = 0; w < 4; w++)
    right.words[w] = logic<(A & B) | (A & C) | (B & C)>(a.words[w], b.words[w], c.words[w]);
  return right;
}

// Take one tree for each team of a warp. `room` gets a byte for each row: its last exit, or
// EXITS - 1 if it took none.
FUNCTION void follow(const StepPair* steps, u32 step_count, Room& room) {
  const u32 lane = threadIdx.x % WARP, mask_zero = shared_address(shared + lane % LANES);
  const u32 before_slots = shared_address(&room.slots[0][lane] - WARP);
  constexpr u32 QUARTER_SLOT = sizeof(room.slots[0]) / 4;
  Quad on_chain = {~0u, ~0u, ~0u, ~0u};
  u32 last_exit[4][8];
  UNROLL for (int w = 0; w < 4; w++)
    UNROLL for (int bit = 0; bit < 8; bit++) last_exit[w][bit] = bit < EXIT_BITS ? ~0u : 0;

  steps += lane / LANES;
  NO_UNROLL for (u32 first = 0; first < step_count; first += STEPS_AT_ONCE) {
    Quad right[STEPS_AT_ONCE];
    u32 control[STEPS_AT_ONCE], any_exit[4] = {};
    UNROLL for (int s = 0; s < STEPS_AT_ONCE; s++) {
      // Several tests are made at once, as the compiler may not move their loads past a push.
      UNROLL for (int t = s; s % TESTS_AT_ONCE == 0 && t < s + TESTS_AT_ONCE; t += 2) {
        const StepPair pair = steps[t / 2 * TEAMS];
        UNROLL for (int i = 0; i < 2; i++) {
          control[t + i] = pair.words[2 * i + 1];
          right[t + i] = test(pair.words[2 * i], control[t + i], mask_zero);
        }
      }
      const u32 pop = control[s] & 0xff0000, push = control[s] & 0x7f000000;
      const u32 pop_at = eager(index_by_byte(pop, 2, QUARTER_SLOT, before_slots));
      const u32 push_at = eager(index_by_byte(push, 3, QUARTER_SLOT, before_slots));
      const u32 exit_is_left = i32(control[s]) >> 31;
      if (pop) on_chain = *shared_pointer<Quad>(pop_at);
      Quad exit;
      UNROLL for (int w = 0; w < 4; w++) {
        const u32 rows = logic<A & (B ^ C)>(on_chain.words[w], right[s].words[w], exit_is_left);
        exit.words[w] = rows;
        on_chain.words[w] ^= rows;
        any_exit[w] |= rows;
        UNROLL for (int bit = 0; bit < 3; bit++)
          last_exit[w][bit] = s >> bit & 1 ? last_exit[w][bit] | rows : last_exit[w][bit] & ~rows;
      }
      if (push) *shared_pointer<Quad>(push_at) = exit;
    }
    steps += STEPS_AT_ONCE / 2 * TEAMS;
    UNROLL for (int bit = 3; bit < EXIT_BITS; bit++) {
      const u32 is_set = -(first >> bit & 1);
      UNROLL for (int w = 0; w < 4; w++)
        last_exit[w][bit] = choose(any_exit[w], is_set, last_exit[w][bit]);
    }
  }
  UNROLL for (int w = 0; w < 4; w++) transpose(last_exit[w]);
  UNROLL for (int j = 0; j < 8; j++)
    room.slots[j][lane] = {last_exit[0][j], last_exit[1][j], last_exit[2][j], last_exit[3][j]};
}

// A *bundle* is the TEAMS trees that a warp takes at once. Output o has the bundles from
// bundle_starts[o] up to bundle_starts[o + 1]. `steps` has shape (bundles, step_count / 2, TEAMS),
// and `values` (bundles, TEAMS, EXITS). Shared memory holds the masks, then a Room for each warp.
KERNEL(512, 1) scan(const u8* __restrict__ strips, i64 row_count, float* __restrict__ scores,
                 const StepPair* __restrict__ steps, const Quad* __restrict__ values,
                 const i64* __restrict__ bundle_starts, const float* __restrict__ base,
                 u32 row_bytes, u32 step_count, u32 output_count) {
  const u32 warp = threadIdx.x / WARP, warps = blockDim.x / WARP, lane = threadIdx.x % WARP;
  Room* const rooms = (Room*)((u8*)shared + row_bytes * PLANE_MASKS * MASK_BYTES);
  make_masks(strips, row_count, row_bytes);

  // Word w of slot j has the exits of four rows: r, r + 8, r + 16 and r + 24, for r = 32 * w + j.
  const u32 slot = threadIdx.x / MASK_WORDS, word = threadIdx.x % MASK_WORDS;
  const i64 first_row = i64(blockIdx.x) * BLOCK_ROWS + 32 * word + slot;
  const bool is_adder = slot < 8;
  NO_UNROLL for (u32 output = 0; output < output_count; output++) {
    float sums[4];
    UNROLL for (int r = 0; r < 4; r++) sums[r] = base[output];
    const u32 end = bundle_starts[output + 1];
    NO_UNROLL for (u32 first = bundle_starts[output]; first < end; first += warps) {
      __syncthreads();  // The masks are complete, and no thread is still adding.
      if (const u64 bundle = first + warp; bundle < end) {
        constexpr u32 QUADS = sizeof(Room::values) / sizeof(Quad);
        UNROLL for (u32 i = 0; i < QUADS; i += WARP)
          if (i + lane < QUADS)
            ((Quad*)rooms[warp].values)[i + lane] = values[bundle * QUADS + i + lane];
        follow(steps + bundle * (step_count / 2) * TEAMS, step_count, rooms[warp]);
      }
      __syncthreads();  // The exits are complete.
      const u32 filled = is_adder ? min(warps, end - first) : 0;
      NO_UNROLL for (u32 i = 0; i < filled; i++) {
        const u32 first_value = __cvta_generic_to_shared(rooms[i].values);
        UNROLL for (u32 team = 0; team < TEAMS; team++) {
          const u32 exits = ((const u32*)rooms[i].slots[slot])[team * MASK_WORDS + word];
          UNROLL for (int r = 0; r < 4; r++) {
            const float* value = shared_pointer<float>(index_by_byte(exits, r, 4, first_value));
            sums[r] = add_float32(sums[r], value[team * EXITS]);
          }
        }
      }
    }
    UNROLL for (int r = 0; r < 4; r++)
      if (is_adder && first_row + 8 * r < row_count)
        scores[(first_row + 8 * r) * output_count + output] = sums[r];
  }
}
