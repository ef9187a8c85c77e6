# Dagster instance settings. `histoatlas run` and `ui` copy these into a new STUDY/.dagster.
telemetry:
  enabled: false

nux:
  enabled: false

# Each run holds a model and a few tiles, and uses every core.
concurrency:
  runs:
    max_concurrent_runs: 2

run_queue:
  dequeue_interval_seconds: 1

# A run that never starts is marked as failed, which frees its concurrency slot.
run_monitoring:
  enabled: true
  start_timeout_seconds: 600

retention:
  sensor:
    purge_after_days:
      skipped: 7
