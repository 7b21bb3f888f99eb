"""What acceptance asks of each lane and of the box. A check returns a finding and changes nothing."""
