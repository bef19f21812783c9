"""PopART's options, data flows and devices in poprep's own terms. PopXL and PopTorch take those objects too."""

from popart.translation.checks import check_engine_options, check_options
from popart.translation.session import prepare, report_folder, session_settings
from popart.translation.step import step_settings

__all__ = ["check_engine_options", "check_options", "prepare", "report_folder", "session_settings", "step_settings"]
