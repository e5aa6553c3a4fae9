# Shortens exllamav3's lists of template instances to mcg and mul1 at 2, 3 and 4 bits, with f16
# outputs. It changes no kernel, and no choice among those instances.

# exl3_kernel_map.cuh
s/^ *EXL3_GEMM_KERNEL_INSTANCES\(K, true, cb\)/nullptr/
s/^ *EXL3_MGEMM_KERNEL_INSTANCES\(K, (true|false), cb\)/nullptr/

# exl3_gemv.cu
s/SEL_GRID\(4, 0, false\)|SEL_GRID\([23], [12], true\)//g
s/SEL\(bits_, cb_, true, [^)]*\)//g

# exl3_gemv_fp32.cu
/^ *case [15-8]: return .*exl3_gemv_fp32_kernel/d
/^ *case [1-8]: return .*exl3_(mgemm|moe_coop)_fp32/d
s/c_fp32 \? \(void\*\) exl3_gemv_fp32_kernel<[2-4], true> : //

# reconstruct.cu
s/^(#define __\(i, cb\) \w+)<i, cb>/\1<i == 3 || i == 4 ? i : 2, cb == 2 ? 2 : 1>/
s/(reconstruct\w*_kernel)<[123], 2, true>/\1<2, 1>/g
