"""The least that a Streamlit page with one control and one chart can do."""

import altair as alt
import numpy as np
import pandas as pd
import streamlit as st

st.title("A bare page")
seed = st.number_input("Seed", 0, key="bare:seed")
points = pd.DataFrame(np.random.default_rng(seed).random((100, 2)), columns=["x", "y"])
with st.container(key="main-chart"):
    st.altair_chart(alt.Chart(points).mark_point().encode(x="x:Q", y="y:Q"))
