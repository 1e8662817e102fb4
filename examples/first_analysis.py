"""Put data in a sandbox, analyse it over several cells, and bring back a plot and a file."""

from kernelpool import Limits, Pool

SALES = "region,total\nnorth,120\nsouth,80\nnorth,40\nwest,95\nsouth,30\n"

with Pool(warm=1, limits=Limits(memory="512m")) as pool, pool.lease() as session:
    session.files.write("sales.csv", SALES)  # files.upload(path) copies one from this machine

    # Variables last from one cell to the next.
    session.run("import pandas as pd; df = pd.read_csv('sales.csv')")
    result = session.run("totals = df.groupby('region').total.sum(); totals")
    print(result.to_text())  # what to show a model

    result = session.run("totals.plot.bar(rot=0); totals.to_csv('totals.csv')")
    result.images[0].save("totals.png")
    session.files.download("totals.csv")
    print("Saved totals.png and totals.csv.")
