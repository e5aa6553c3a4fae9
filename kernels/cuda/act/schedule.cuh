// A layer, as its kernels get it. A tile is TOKENS rows of x by 128 columns of W, and IC is cut
// into chunks of 128.
#pragma once
#include "layout.cuh"
#include "../include/schedule.cuh"

struct Layer : Schedule {
  const u32* weights; // the code, or W decoded ahead: see weights.cuh
  const u8* a;        // see layout.cuh
  const float* scale; // [rows]
  const Half* rout;   // [128 * blocks]
  const float* s_out; // [128 * blocks]
  Half* slots;        // [slot, TOKENS, 128]
  BFloat16* y;        // [rows, 128 * blocks]
  int rows;
  int tile_shift;  // TOKENS is 2 to this power
  float shrink;  // a power of two that brings any sum into f16's range
};
