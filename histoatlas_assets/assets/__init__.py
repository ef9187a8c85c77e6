"""The asset definitions. Each imports torch, Zarr and other slow libraries only inside its compute function."""
