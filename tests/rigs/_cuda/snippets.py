"""Small kernels, for the rig's own tests."""


def kernel(cupy, parameters, body, before=""):
    """`t` is the thread's index in its block."""
    code = f"""{before}
extern "C" __global__ void snippet({parameters}) {{
  const unsigned t = threadIdx.x;
  {body}
}}"""
    return cupy.RawKernel(code, "snippet")


def run(cupy, body, out, threads=1, grid=(1,), before="", shared_bytes=0):
    """Run `body` on a copy of the NumPy array `out`, and give what it became."""
    c_type = {"int32": "int", "uint32": "unsigned", "float32": "float", "float64": "double"}
    on_gpu = cupy.asarray(out)
    snippet = kernel(cupy, f"{c_type[out.dtype.name]}* out", body, before)
    snippet(grid, (threads,), (on_gpu,), shared_mem=shared_bytes)
    return on_gpu.get()
