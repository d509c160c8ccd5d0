"""The conventions of transformers."""

GROUPED_PRODUCT = "transformers::grouped_mm_fallback"  # the op that it calls under a compiler, for eager's `grouped_mm`
