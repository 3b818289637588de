"""Pretended GPUs under the real CuPy. Each kernel's PTX is translated to C++ and run on the CPU.

    plug.py           points CuPy's calls to CUDA at the runtime
    arguments.py      checks the arguments of each launch
    site/             applies plug.py in a new process, when that process imports CuPy
    runtime/          the calls of the CUDA runtime and driver, and the scheduler of threads
    ptx.py            parses PTX
    operands.py       gives each operand's C++
    instructions.py   gives each instruction's C++
    translate.py      puts a kernel together
    build.py          compiles C++, and caches the result

The rig takes the least convenient behaviour that CUDA allows. Queued work runs only when something
waits for it, threads run one at a time in a changing order, and new memory holds poison.

It differs from a GPU in these ways:

- It runs PTX, so it knows nothing of registers or speed, and never fuses a product with a sum.
- Approximate instructions use the host's functions, whose last bits may differ.
- A fault is reported once, by the next wait for its stream. A GPU would fail every later call too.
- A thread that spins until another writes is stopped as an endless loop.
- A thread that ends while others wait at a barrier is an error. Recent GPUs let that pass.
- Code that CuPy ships compiled (Thrust, CUB, cuBLAS) does not run.
"""
