"""TensorRT-RTX is chosen unless the user, the GPU or a file needs standard TensorRT."""

import os
import subprocess
import sys

import pytest

from trtcompile import TrtCompileError
from trtcompile.errors import TensorRTError
from trtcompile.target.library import checked, logger, trt
from trtcompile.target.selection import RTX, STANDARD, Library, preferences

OURS, THEIRS = Library(RTX, "1.6.1.120"), Library(STANDARD, "10.15.1.29")


@pytest.mark.parametrize(
    ("asked", "built_by", "gpu", "order"),
    [
        ("", None, None, [RTX, STANDARD]),
        ("", OURS, (9, 0), [RTX, STANDARD]),
        ("", THEIRS, (8, 9), [STANDARD, RTX]),
        ("", None, (10, 0), [STANDARD, RTX]),
        ("", None, (12, 0), [RTX, STANDARD]),
        (" Standard", OURS, (8, 9), [STANDARD]),
        ("rtx", THEIRS, (10, 0), [RTX]),
    ],
)
def test_the_order_of_preference(asked, built_by, gpu, order):
    assert list(dict(preferences(asked, built_by, gpu))) == order


def test_an_unknown_name_is_refused():
    with pytest.raises(TrtCompileError, match="must be 'rtx' or 'standard', not 'trt'"):
        list(preferences("trt", None, None))


def test_versions_that_cannot_work_are_known():
    assert OURS.shortcoming((9, 0)) is None and THEIRS.shortcoming((9, 0)) is None
    assert "older than 10.15" in Library(STANDARD, "10.9.0").shortcoming(None)
    assert "older than 1.6" in Library(RTX, "1.4.0.76").shortcoming(None)
    assert "refuses Hopper" in Library(RTX, "1.7.1").shortcoming((9, 0))
    assert Library(RTX, "1.7.1").shortcoming((8, 9)) is None


@pytest.mark.parametrize(
    ("asked", "said"),
    [("", "because it is the tested library"), ("standard", "pip install 'tensorrt>=10.15'")],
)
def test_an_empty_folder_is_not_taken_for_tensorrt(tmp_path, asked, said):
    (tmp_path / "tensorrt").mkdir()
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "TRTCOMPILE_TENSORRT": asked}
    line = [sys.executable, "-m", "trtcompile", "doctor"]
    done = subprocess.run(line, env=environment, capture_output=True, text=True)
    assert said in done.stdout + done.stderr and "Traceback" not in done.stderr


def test_importing_the_package_selects_nothing():
    """So that the first file to be loaded still can."""
    code = "from trtcompile import *; import sys; sys.exit('tensorrt_rtx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_skipped_tactic_is_no_error():
    with checked("build"):
        logger().log(trt.ILogger.ERROR, "Error Code: 9: Skipping tactic 0x01 due to exception")
    with pytest.raises(TensorRTError, match="no kernel"), checked("build"):
        logger().log(trt.ILogger.ERROR, "Error Code 10: no kernel")
