"""The marks that upstream's tests import. They are apart because pytest refuses a mark before it is declared."""

import pytest

skip_pre_ada = pytest.mark.skip_pre_ada
skip_pre_hopper = pytest.mark.skip_pre_hopper
skip_pre_blackwell = pytest.mark.skip_pre_blackwell
skip_post_blackwell = pytest.mark.skip_post_blackwell
skip_nvlink_inactive = pytest.mark.skip_nvlink_inactive
