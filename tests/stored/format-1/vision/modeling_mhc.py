from hf_mhc import MHCConfig, MHCForCausalLM, MHCForImageTextToText, MHCForSequenceClassification, MHCForTokenClassification, MHCModel
