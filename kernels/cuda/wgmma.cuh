// wgmma with M = 64, N = 64, 128 or 256, and 32 bytes of K. Each warp's 16 rows of the accumulator are laid out as
// those of mma.sync.
#pragma once

#include "hopper.cuh"
#include "tensor_core.cuh"

struct e4m3;

// The matrix descriptor of boxes with the 128-byte swizzle, from `chunks` of 16 bytes after `s_start`. Eight rows take
// 1024 bytes. In a cluster, an address has its block's rank above the 18 bits that a descriptor takes. The asm keeps
// the arithmetic in 32 bits.
DEVICE u64 make_descriptor(const void* s_start, u32 chunks, u32 box_bytes) {
    u32 start;
    asm("bfe.u32 %0, %1, 4, 14;" : "=r"(start) : "r"(shared_address(s_start)));
    u64 descriptor;
    asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor)
        : "r"(start + chunks + (box_bytes / 16 << 16)), "n"(1 << 30 | 1024 / 16));
    return descriptor;
}

// The descriptor of K step `step` of a K-major operand, from row `row` of the box on.
template <int ROWS> DEVICE u64 k_major(const Box<ROWS>& s_box, int step, u32 row = 0) {
    return make_descriptor(&s_box.chunks[row], 2 * step, 16);
}

// The descriptor of K step `step` of an MN-major operand: K runs down the rows, and N across consecutive boxes.
template <int ROWS> DEVICE u64 mn_major(const Box<ROWS>& s_box, int step) {
    static_assert(ROWS % 16 == 0, "a K step takes 16 rows of the box");
    return make_descriptor(&s_box, 16 * 8 * step, sizeof s_box);
}

// Keeps the compiler from moving a use of the registers across this point.
template <int BLOCKS> DEVICE void fence_operands(Floats<4> (&d)[BLOCKS]) {
#pragma unroll
    for (auto& block : d) asm volatile("" : "+f"(block[0]), "+f"(block[1]), "+f"(block[2]), "+f"(block[3]) :: "memory");
}

template <int COUNT> DEVICE void fence_operands(Matrices (&a)[COUNT]) {
#pragma unroll
    for (auto& m : a) asm volatile("" : "+r"(m.part[0]), "+r"(m.part[1]), "+r"(m.part[2]), "+r"(m.part[3]) :: "memory");
}

// Starts the wgmma of `issue`. `registers` must include all that they read or write.
template <class Issue, class... Registers> DEVICE void start_wgmma(Issue issue, Registers&... registers) {
    (fence_operands(registers), ...);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    issue();
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// The same, and then waits for all that have been started.
template <class Issue, class... Registers> DEVICE void run_wgmma(Issue issue, Registers&... registers) {
    start_wgmma(issue, registers...);
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    (fence_operands(registers), ...);
}

// Stores a 16x16 A fragment. Lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
DEVICE void store_matrices(void* s_row, const Matrices& m) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(shared_address(s_row)), "r"(m.part[0]), "r"(m.part[1]), "r"(m.part[2]),
                    "r"(m.part[3]) : "memory");
}

#define BLOCK_OF_D(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define FOUR_BLOCKS(i) BLOCK_OF_D(i), BLOCK_OF_D(i + 1), BLOCK_OF_D(i + 2), BLOCK_OF_D(i + 3)
#define D_64 FOUR_BLOCKS(0), FOUR_BLOCKS(4)
#define D_128 D_64, FOUR_BLOCKS(8), FOUR_BLOCKS(12)
#define D_256 D_128, FOUR_BLOCKS(16), FOUR_BLOCKS(20), FOUR_BLOCKS(24), FOUR_BLOCKS(28)
#define NAMES_64                                                                \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "    \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_128                                                                                 \
    NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
             "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_256                                                                                                   \
    NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "                  \
              "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "                    \
              "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, "        \
              "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA(SHAPE, TYPE) "wgmma.mma_async.sync.aligned." SHAPE ".f32." TYPE "." TYPE " "

template <class T> struct Wgmma;

// d = a * b^T, plus d if ADDS. Both operands are K-major.
#define DEFINE_K_MAJOR(K, TYPE, MODES)                                                     \
    template <bool ADDS> DEVICE static void multiply(Floats<4> (&d)[8], u64 a, u64 b) {    \
        asm volatile(WGMMA("m64n64" K, TYPE) "{" NAMES_64 "}, %32, %33, %34, " MODES ";"   \
                     : D_64 : "l"(a), "l"(b), "n"(int(ADDS)) : "memory");                  \
    }                                                                                      \
    template <bool ADDS> DEVICE static void multiply(Floats<4> (&d)[16], u64 a, u64 b) {   \
        asm volatile(WGMMA("m64n128" K, TYPE) "{" NAMES_128 "}, %64, %65, %66, " MODES ";" \
                     : D_128 : "l"(a), "l"(b), "n"(int(ADDS)) : "memory");                 \
    }

// d += a * b, where b is MN-major, and a is K-major or in registers.
#define DEFINE_MN_MAJOR(TYPE)                                                                                      \
    DEVICE static void multiply_mn_major(Floats<4> (&d)[32], u64 a, u64 b) {                                       \
        asm volatile(WGMMA("m64n256k16", TYPE) "{" NAMES_256 "}, %128, %129, 1, 1, 1, 0, 1;"                       \
                     : D_256 : "l"(a), "l"(b) : "memory");                                                         \
    }                                                                                                              \
    DEVICE static void multiply_mn_major(Floats<4> (&d)[16], const Matrices& a, u64 b) {                           \
        asm volatile(WGMMA("m64n128k16", TYPE) "{" NAMES_128 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"           \
                     : D_128 : "r"(a.part[0]), "r"(a.part[1]), "r"(a.part[2]), "r"(a.part[3]), "l"(b) : "memory"); \
    }

template <> struct Wgmma<bf16> { DEFINE_K_MAJOR("k16", "bf16", "1, 1, 0, 0") DEFINE_MN_MAJOR("bf16") };
template <> struct Wgmma<fp16> { DEFINE_K_MAJOR("k16", "f16", "1, 1, 0, 0") DEFINE_MN_MAJOR("f16") };
template <> struct Wgmma<e4m3> { DEFINE_K_MAJOR("k32", "e4m3", "1, 1") };

// d = a * b^T over one box of K, plus d if `adds`. a is the 64 rows of `s_a` from `row` on.
template <class T, int BLOCKS, int ROWS>
DEVICE void wgmma_boxes(Floats<4> (&d)[BLOCKS], const Box<ROWS>& s_a, u32 row, const Box<8 * BLOCKS>& s_b, bool adds) {
    static_assert(BLOCKS == 8 || BLOCKS == 16, "only N = 64 and N = 128 have an instruction above");
    static_assert(ROWS % 64 == 0, "wgmma reads 64 rows of A");
#pragma unroll
    for (int step = 0; step < 4; ++step) {
        const u64 a = k_major(s_a, step, row), b = k_major(s_b, step);
        if (adds || step > 0) Wgmma<T>::template multiply<true>(d, a, b);
        else Wgmma<T>::template multiply<false>(d, a, b);
    }
}
