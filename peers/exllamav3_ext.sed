# Shortens exllamav3's lists of template instances to mcg at 2 and 3 bits with f16 outputs.
# It changes no kernel, and no choice among those instances.

# exl3_kernel_map.cuh
s/^ *EXL3_GEMM_KERNEL_INSTANCES\(K, true, cb\)/nullptr/
s/^ *EXL3_MGEMM_KERNEL_INSTANCES\(K, (true|false), cb\)/nullptr/

# exl3_gemv.cu
/^ *SEL_GRID\([34],/d
s/^ *SEL_GRID\(2,.*/SEL_GRID(2, 1, false) SEL_GRID(3, 1, false)/
s/SEL\(bits_, cb_, true, [^)]*\)//g

# reconstruct.cu
s/^(#define __\(i, cb\) \w+)<i, cb>/\1<i == 3 ? 3 : 2, 1>/
s/(reconstruct\w*_kernel)<[123], 2, true>/\1<2, 1>/g
