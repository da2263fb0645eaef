"""Tables 1 and 2 and Figure 1 of Fard, Pineau and Szepesvári (2011)."""
