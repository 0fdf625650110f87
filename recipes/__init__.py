"""The example recipes. They install as `hf_mhc.recipes`, from where `hf-mhc recipes` copies them."""
