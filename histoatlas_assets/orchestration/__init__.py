"""The Dagster definitions, and the instance that records their runs.

``home``, ``materialization`` and ``orphaned_runs`` do not import Dagster at module level, so that planning stays fast.
"""
