// What Hopper's epilogues keep in shared memory. plan.py mirrors the sizes.
#pragma once
#include "output.cuh"

// A finished tile, so that y is written in whole lines: L2 takes single sectors too slowly.
template <int TOKENS> struct Outbox {
  alignas(16) u16 rows[TOKENS][BLOCK + 8];  // the padding spreads them over the banks

  template <class Format>
  INLINE void fill(const Output<false>& output, const Tile& tile, float (&sums)[TOKENS / 2]) {
    if constexpr (IS_ACROSS<Format>) add_bias_across(output, tile, sums);
    if (sizeof(typename Format::X) == 2 && output.product.is_gated) {
      output.each_token(sums, [&](int token, float gate, float up) {
        rows[threadIdx.x % 4 * 2 + token][own_pair()] = output.gated(gate, up);
      });
    } else if (output.product.is_half) {
      fill_with<IS_ACROSS<Format>, pack_half2>(output, sums);
    } else {
      fill_with<IS_ACROSS<Format>, pack_bfloat2>(output, sums);
    }
  }

  template <int THREADS> INLINE void write(const Product& product, const Tile& tile) const {
    const int thread = threadIdx.x % THREADS, first = tile.block * BLOCK >> product.is_gated;
    const int width = min(product.columns - first, BLOCK >> product.is_gated);
    u16* y = static_cast<u16*>(product.y) + i64(tile.first_row) * product.y_pitch + first;
    auto copy = [&](auto vector, int lanes) {
      using Unit = decltype(vector);
      const int step = THREADS / lanes, live = width * 2 / sizeof(Unit);
#pragma unroll 1
      for (int unit = thread % lanes; unit < live; unit += lanes) {
        u16* to = y + i64(thread / lanes) * product.y_pitch;
#pragma unroll 4
        for (int row = thread / lanes; row < tile.rows; row += step) {
          reinterpret_cast<Unit*>(to)[unit] = reinterpret_cast<const Unit*>(rows[row])[unit];
          to += i64(step) * product.y_pitch;
        }
      }
    };
    if ((product.y_pitch | width) % 8 == 0) copy(uint4{}, 16);
    else copy(u16{}, 64);
    __syncwarp();
  }

 private:
  // In an Across format a thread has four of every 16 channels.
  static INLINE int channel_across(int i) {
    return i % 64 / 8 * 16 + threadIdx.x % 4 * 4 + i % 2 * 2 + i / 4 % 2;
  }

  static INLINE void add_bias_across(const Output<false>& output, const Tile& tile,
                                     float (&sums)[TOKENS / 2]) {
    const Product& product = output.product;
    if (!product.bias) return;
#pragma unroll
    for (int i = 0; i < TOKENS / 2; ++i) {
      const int column = min(tile.block * BLOCK + channel_across(i), product.columns - 1);
      sums[i] += output.widened(static_cast<const u16*>(product.bias)[column]);
    }
  }

  template <bool ACROSS, u32 pack(float, float)>
  INLINE void fill_with(const Output<false>& output, const float (&sums)[TOKENS / 2]) {
    if constexpr (ACROSS) {
      const int token = threadIdx.x / 32 * 16 + own_pair() % 8;
#pragma unroll
      for (int i = 0; i < TOKENS / 2; i += 4) {
        const float* own = sums + i / 8 * 8 + i % 8 / 2;
        u16* to = rows[token + i / 64 * 128 + i % 8 * 2] + channel_across(i / 8 * 8);
        *reinterpret_cast<uint2*>(to) = {pack(own[0], own[4]), pack(own[1], own[5])};
      }
    } else {
      output.each_token(sums, [&](int token, float low, float high) {
        reinterpret_cast<u32*>(rows[threadIdx.x % 4 * 2 + token])[own_pair()] = pack(low, high);
      });
    }
  }
};

// The parts of a gathered tile of 16 tokens. Each warp posts its sums to one block of the cluster,
// whose warp of the same number adds them up. That is one trip, where asking for them takes three.
struct Inbox {
  Barrier is_full;
  float4 parts[14][2][32];  // the most, for 8 warps in 7 blocks

  INLINE void open() { is_full.init(MULTIPLYING_THREADS / 32); }

  // Every block's inbox must be open.
  INLINE void gather(const Output<false>& output, const Tile& tile, const float (&sums)[8],
                     u32 rank, u32 owner, int count) {
    const int lane = threadIdx.x % 32, eights = tile.rows > 8 ? 2 : 1;
    auto* own = parts + threadIdx.x / 32 - owner;
    send(owner, &own[rank][0][lane], {sums[0], sums[1], sums[2], sums[3]}, is_full);
    if (eights > 1) send(owner, &own[rank][1][lane], {sums[4], sums[5], sums[6], sums[7]}, is_full);
    if (lane == 0) is_full.arrive_expecting(rank == owner ? count * eights * sizeof(**own) : 0);
    if (rank != owner) return;
    is_full.wait(0);
    output.add_up<2>(0, count, [&](int part, int eight) { return own[part][eight][lane]; });
  }
};

// The two warpgroups' sums of a Narrow format. Each adds up and writes half of the tokens.
template <int TOKENS> struct Swap {
  static constexpr int HALF = TOKENS / 4;  // of a thread's sums
  float4 given[HALF / 4][MULTIPLYING_THREADS];

  INLINE void add_up(const Output<false>& output, const float (&sums)[2 * HALF]) {
    const bool is_second = threadIdx.x >= 128;
    float kept[HALF];
#pragma unroll
    for (int i = 0; i < HALF; i += 4) {
      auto other = [&](int j) { return is_second ? sums[i + j] : sums[HALF + i + j]; };
      given[i / 4][threadIdx.x] = {other(0), other(1), other(2), other(3)};
    }
    sync_threads(1, MULTIPLYING_THREADS);
#pragma unroll
    for (int i = 0; i < HALF; ++i) {
      const auto others = load_vector<4>(&given[i / 4][threadIdx.x ^ 128].x);
      kept[i] = (is_second ? sums[HALF + i] : sums[i]) + others.at[i % 4];
    }
    output.write<false>(kept, TOKENS / 2 * is_second);
  }
};
