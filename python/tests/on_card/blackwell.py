"""Products on tensor memory from compilers that each work out their own layouts. Small integers make them exact."""

import pytest
import torch


def operands(m, n, k):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-4, 5, shape, generator=generator).bfloat16() for shape in ((m, k), (n, k)))
    return a.cuda(), b.cuda(), a.float() @ b.float().T


def test_tilelang():
    import tilelang
    import tilelang.language as T

    m, n, k, step = 128, 64, 128, 64

    @T.prim_func
    def matmul(a: T.Tensor((m, k), "bfloat16"), b: T.Tensor((n, k), "bfloat16"), c: T.Tensor((m, n), "float32")):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((m, step), "bfloat16"), T.alloc_shared((n, step), "bfloat16")
            sums, loaded = T.alloc_tmem((m, n), "float32"), T.alloc_fragment((m, n), "float32")
            done = T.alloc_barrier(1)
            for index in T.serial(k // step):
                T.copy(a[0, index * step], left)
                T.copy(b[0, index * step], right)
                T.tcgen05_gemm(left, right, sums, transpose_B=True, mbar=done, clear_accum=index == 0)
                T.mbarrier_wait_parity(done, index % 2)
            T.copy(sums, loaded)
            T.copy(loaded, c)
            T.sync_threads()  # TileLang frees tensor memory next, and adds no barrier for the other warps' loads.

    a, b, expected = operands(m, n, k)
    assert torch.equal(tilelang.compile(matmul, out_idx=[2])(a, b).cpu(), expected)


@pytest.mark.parametrize("b_is_transposed", [True, False])
def test_cute_dsl(b_is_transposed):
    from quack.gemm_interface import gemm

    a, b, expected = operands(600, 520, 80)
    product = gemm(a, b.T if b_is_transposed else b.T.contiguous(), out_dtype=torch.float32, tuned=False)
    assert torch.equal(product.cpu(), expected)
