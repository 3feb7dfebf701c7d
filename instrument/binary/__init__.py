"""This package reads and edits file formats: ELF, archives, fatbins and offload bundles."""
