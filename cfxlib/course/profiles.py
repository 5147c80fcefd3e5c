PROFILES = {"demo": 0}
