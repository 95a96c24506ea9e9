"""What training minimises: small pieces, which `combined` weighs and adds."""
