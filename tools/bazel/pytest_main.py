"""The entry point of every pytest target."""

import os
import sys

import pytest


class _Witness:
    """Notes whether any test ran. pytest exits 0 when all of them skip, which Bazel would show as PASSED."""

    saw_a_test = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.saw_a_test |= report.when == "call" and not report.skipped


def main() -> int:
    """Runs pytest with its files, filter and report where Bazel expects them."""
    scratch = os.environ["TEST_TMPDIR"]
    os.environ.setdefault("HOME", scratch)
    # Targets run side by side, where torch's threads would spin against each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    arguments = [
        "--config-file=pyproject.toml",
        "-pno:cacheprovider",
        f"--basetemp={scratch}/pytest",
        f"--junit-xml={os.environ['XML_OUTPUT_FILE']}",
    ]
    if test_filter := os.environ.get("TESTBRIDGE_TEST_ONLY"):
        arguments += ["-k", test_filter]
    witness = _Witness()
    code = pytest.main(arguments + sys.argv[1:], plugins=[witness])
    if code == pytest.ExitCode.OK and not witness.saw_a_test:
        print("Every test was skipped, so this target has checked nothing. The reasons are above.")
        return pytest.ExitCode.TESTS_FAILED
    return code


if __name__ == "__main__":
    sys.exit(main())
