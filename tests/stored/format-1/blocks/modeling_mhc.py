from hf_mhc import MHCConfig, MHCForCausalLM, MHCForSequenceClassification, MHCForTokenClassification, MHCModel
