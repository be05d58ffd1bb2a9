"""The audit for gradient masking: symptoms, checks, causes and the verdict."""
