// The PTX instructions that take more than one C++ operator. instructions.py says which is which.
#pragma once

#include "kernel.h"

#define f16 _Float16  // A macro, so that only kernels that use it need a compiler that has it.

INLINE void count_instructions(u32 count) {
  if ((running.instructions += count) > running.instruction_limit) stop_endless_loop();
}

// Integers

template <class T> constexpr u32 BITS = 8 * sizeof(T);
template <class T> constexpr bool IS_SIGNED = T(-1) < 0;

template <class T> INLINE T least(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T greatest(T a, T b) { return a > b ? a : b; }

template <class T> INLINE T high_product(T a, T b) { return s128(a) * b >> BITS<T>; }

// Dividing by 0, or the least integer by -1, would stop the host with a signal. A GPU carries on.
template <class T> INLINE T quotient(T a, T b) {
  if (b == 0) return T(POISON);
  return IS_SIGNED<T> && b == T(-1) ? -a : a / b;
}

template <class T> INLINE T shift_left(T a, u32 count) { return count < BITS<T> ? a << count : 0; }

template <class T> INLINE T shift_right(T a, u32 count) {
  return count < BITS<T> ? a >> count : a < 0 ? -1 : 0;
}

INLINE u64 joined(u32 low, u32 high) { return u64(high) << 32 | low; }
INLINE u64 low_bits(u32 count) { return shift_left<u64>(1, count) - 1; }

template <class T> INLINE T extract_field(T a, u32 start, u32 length) {
  const u64 field = shift_right(a, start) & low_bits(length);
  const bool negative = IS_SIGNED<T> && length && shift_right(a, start + length - 1) & 1;
  return negative ? field | ~low_bits(length) : field;
}

template <class T> INLINE T insert_field(T field, T into, u32 start, u32 length) {
  const T mask = shift_left(low_bits(length), start);
  return (into & ~mask) | (shift_left(field, start) & mask);
}

// The highest bit that is not a copy of the sign, or -1.
template <class T> INLINE s32 highest_bit(T a) {
  const u64 bits = a < 0 ? ~a : a;
  return bits ? 63 - __builtin_clzll(bits) : -1;
}

template <class T> INLINE s32 shift_to_top(T a) {
  return highest_bit(a) < 0 ? -1 : BITS<T> - 1 - highest_bit(a);
}

template <class T> T reversed(T a) {
  T result = 0;
  for (u32 bit = 0; bit < BITS<T>; bit++) result = result << 1 | (a >> bit & 1);
  return result;
}

inline u32 look_up_bits(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (u32 row = 0; row < 8; row++)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

// Each nibble of `selectors` picks a byte. Its top bit asks for that byte's sign instead.
inline u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (u32 n = 0; n < 4; n++, selectors >>= 4) {
    const s8 byte = joined(low, high) >> 8 * (selectors & 7);
    result |= u32(u8(selectors & 8 ? byte >> 7 : byte)) << 8 * n;
  }
  return result;
}

template <class T> INLINE T byte_of(T a, u32 n) { return T(a << (24 - 8 * n)) >> 24; }

template <class A, class B> INLINE u32 dot_of_bytes(A a, B b) {
  return byte_of(a, 0) * byte_of(b, 0) + byte_of(a, 1) * byte_of(b, 1) +
         byte_of(a, 2) * byte_of(b, 2) + byte_of(a, 3) * byte_of(b, 3);
}

template <class A, class B> INLINE u32 dot_of_halves(A a, B b, u32 first_byte) {
  return (A(a << 16) >> 16) * byte_of(b, first_byte) + (a >> 16) * byte_of(b, first_byte + 1);
}

template <class T, class Wide> T clamped(Wide a) {
  const T most = low_bits(BITS<T> - IS_SIGNED<T>), lowest = ~most;
  return a >= Wide(most) ? most : a <= Wide(lowest) ? lowest : T(a);
}

// Floats

INLINE f32 flushed(f32 a) {
  const u32 bits = __builtin_bit_cast(u32, a);
  return __builtin_bit_cast(f32, bits & 0x7f800000 ? bits : bits & 0x80000000);
}

// A GPU's float32 arithmetic has only one NaN.
INLINE f32 canonical(f32 a) { return a == a ? a : __builtin_bit_cast(f32, 0x7fffffff); }
INLINE f64 canonical(f64 a) { return a; }

// The approximate float64 reciprocal sets only the upper word.
INLINE f32 rough(f32 a) { return a; }
INLINE f64 rough(f64 a) { return __builtin_bit_cast(f64, __builtin_bit_cast(u64, a) >> 32 << 32); }

INLINE f32 fused(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
INLINE f64 fused(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }

template <class T> INLINE bool unordered(T a, T b) { return __builtin_isunordered(a, b); }

// NaN loses to any number, and -0 is less than +0.
template <class T> T least_number(T a, T b) {
  return b != b || a < b || (a == b && __builtin_signbit(a)) ? a : b;
}

INLINE f64 within_0_and_1(f64 a) { return a > 0 ? least(a, 1.0) : 0; }

template <class T, class From> T to_integer(f64 whole) {
  if (whole == whole) return clamped<T>(whole);
  return sizeof(T) == 8 || sizeof(From) == 8 ? T(1) << (BITS<T> - 1) : 0;
}

// Keeps the compiler from folding an operation, or moving it out of the life of a `Rounding`.
template <class T> INLINE T opaque(T a) {
  volatile T copy = a;
  return copy;
}

// Warps

inline u32 lanes_with(u64 value, const Exchange& all) {
  u32 lanes = 0;
  for (u32 lane = 0; lane < WARP; lane++) lanes |= u32(all.values[lane] == value) << lane;
  return lanes & all.lanes;
}

inline u32 lanes_with(u64 value, u32 members) {
  return lanes_with(value, exchange(value, members));
}

inline u32 ballot(pred vote, u32 members) { return lanes_with(true, exchange(vote, members)); }

template <class T, class Join> T reduce(T value, u32 members, Join join) {
  const Exchange all = exchange(value, members);
  for (u32 lane = 0; lane < WARP; lane++)
    if (lane != running.lane && all.lanes >> lane & 1) value = join(value, T(all.values[lane]));
  return value;
}

enum Shuffle { UP, DOWN, BFLY, IDX };
struct Shuffled { u32 value; pred in_range; };

// The second byte of `bounds` masks the lane's segment, and the first is its limit within that.
inline Shuffled shuffle(Shuffle mode, u32 value, u32 operand, u32 bounds, u32 members) {
  const s32 lane = running.lane, by = operand % WARP, segment_mask = (bounds >> 8) % WARP;
  const s32 first = lane & segment_mask, limit = first | (bounds % WARP & ~segment_mask);
  const s32 wanted[] = {lane - by, lane + by, lane ^ by, first | (by & ~segment_mask)};
  const pred in_range = mode == UP ? wanted[mode] >= limit : wanted[mode] <= limit;
  const s32 source = in_range ? wanted[mode] : lane;
  const Exchange all = exchange(value, members);
  return {u32(all.lanes >> source & 1 ? all.values[source] : POISON), in_range};
}
