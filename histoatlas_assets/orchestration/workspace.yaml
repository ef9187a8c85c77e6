# Serves the study named by the HISTOATLAS_STUDY environment variable.
load_from:
  - python_module:
      module_name: histoatlas_assets.definitions
      location_name: histoatlas
