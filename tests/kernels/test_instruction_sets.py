"""The CPU kernels' other forms. Each needs a process of its own, since the target is fixed on import."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from shoal_kernels.cpu import target

AVX2 = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"
FORMS = {
    "AVX2": ("haswell", AVX2, platform.machine() == "x86_64"),
    "AVX-512": ("skylake-avx512", f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl", target.AVX512),
}
RUN_KERNEL_TESTS = """
import sys, pytest
from shoal_kernels.cpu import target
assert target.NAME == sys.argv[1], target.NAME
assert pytest.main(["-q", "-x", "-p", "no:cacheprovider", "-k", sys.argv[2], sys.argv[3]]) == 0
"""
# The NEON form is portable IR with NEON's shapes, so the host can run it, and LLVM can then compile it for Arm.
AS_NEON = """
from unittest import mock
import llvmlite.binding as llvm, numba.core.registry
numba.core.registry.cpu_target.target_context
ARM = "aarch64-unknown-linux-gnu"
with mock.patch.object(llvm, "get_process_triple", return_value=ARM):
    from shoal_kernels.cpu import entry
built, build = [], entry.compile_cached
entry.compile_cached = lambda *arguments: built.append(build(*arguments)) or built[-1]
"""
CROSS_COMPILE = """
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(ARM).create_target_machine(cpu="neoverse-n1")
assembly = ""
for kernel in built:
    module = llvm.parse_assembly(kernel.inspect_llvm())
    module.triple, module.data_layout = ARM, str(machine.target_data)
    assembly += machine.emit_assembly(module)
assert len(built) >= 7 and assembly.count("fmla\\tv") > 500
"""


def run_form(script, name, cpu, features, selection, cache):
    env = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "XDG_CACHE_HOME": str(cache)}
    arguments = name, f"({selection}) and not test_instruction_sets", Path(__file__).parent
    result = subprocess.run([sys.executable, "-c", script, *arguments], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.mark.parametrize("name", FORMS)
def test_x86_forms_pass_the_kernel_tests(name, tmp_path):
    cpu, features, runs_here = FORMS[name]
    if not runs_here:
        pytest.skip(f"this processor has no {name}")
    run_form(RUN_KERNEL_TESTS, name, cpu, features, "cpu" if name == "AVX2" else "cpu and bfloat16", tmp_path)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm, the other tests run this form")
def test_neon_form_passes_the_kernel_tests_and_compiles_for_arm(tmp_path):
    script = AS_NEON + RUN_KERNEL_TESTS + CROSS_COMPILE
    run_form(script, "NEON", "haswell", AVX2, "cpu and not torch.float", tmp_path)
