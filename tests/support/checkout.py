"""Where the tests find the project's other files: in a checkout, or in a bundle with fewer."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

needs_checkout = pytest.mark.skipif(not (ROOT / "dev").exists(), reason="needs a checkout")
