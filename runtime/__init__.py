"""From a static, planned graph to results. Internal."""
