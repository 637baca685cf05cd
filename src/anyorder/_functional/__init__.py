"""The public functions, which `anyorder` exports."""
