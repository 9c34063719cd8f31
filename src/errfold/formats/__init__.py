"""Array file formats: raw numbers, `.npy`, `.npz`, HDF5, NetCDF and Zarr, read in chunks."""
