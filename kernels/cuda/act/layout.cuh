// How the rotation hands its activations to the product.
//
// They lie as [token tile][chunk of 128 along IC][token][8 units of 16], so that a tile's chunk is
// one copy. Unit u holds channels 64 * (u / 4) + 2 * (u % 4) + 8 * (0 to 7) + (0, 1): both what one
// lane of the rotation ends with, and the order in which the product's lanes decode weights. It is
// stored at u ^ (token % 8): wgmma's 128-byte swizzle, which keeps plain loads apart too.
#pragma once
#include "../include/common.cuh"

constexpr int BLOCK = 128;                             // the order of both Hadamard transforms
constexpr float HADAMARD_NORM = 0.08838834764831845f;  // 1 / sqrt(128)

// Only Hopper's path multiplies in fp8. The portable one gets the same values as f16.
constexpr int ACTIVATION_BYTES = TARGET_ARCH == 90 ? 1 : 2;
constexpr int UNIT_BYTES = 16 * ACTIVATION_BYTES, TOKEN_BYTES = 8 * UNIT_BYTES;

INLINE int unit_offset(int token, int unit) {
  return token * TOKEN_BYTES + (unit ^ token % 8) * UNIT_BYTES;
}
