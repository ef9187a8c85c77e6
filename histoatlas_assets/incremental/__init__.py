"""The result cache: fingerprints, planning and task execution, without Dagster."""
