"""Problems with known evidences, and a rival sampler to race on them."""
