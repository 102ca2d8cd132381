const mood = (run) => element("span", `mood ${run.state.mood}`, run.state.mood);

function showRun(run) {
  main.append(element("div", "bar top", element("h1", "", run.name), mood(run)), element("p", "", run.state.words), experiment(run));
  main.append(element("div", "figures", ...run.figures.map((each) => figure(...each))));
}

function showRuns() {
  const labels = [...new Set([...runs].sort((one, other) => other.figures.length - one.figures.length).flatMap((run) => run.figures.map(([label]) => label)))];
  const rows = runs.map((run) => {
    const [name, state] = [element("b", "", run.name), mood(run)];
    [name.style.color, state.title] = [colour(bandOf(run)), run.state.words];
    return [name, state, ...labels.map((label) => run.figures.find(([each]) => each === label)?.[1] ?? "")];
  });
  main.append(element("h1", "", `${runs.length} runs`), element("div", "figures", element("div", "card", table(["run", "", ...labels], rows))));
  for (const run of runs.filter((each) => each.state.mood !== "Finished")) main.append(element("p", "", `${run.name}: ${run.state.words}`));
}

function showDifferences() {
  const byKey = [["", ...runs.map((run) => run.name)], ...data.differences];
  // The longer side of the table runs down the page.
  const [header, ...body] = byKey.length > runs.length ? byKey : byKey[0].map((_, column) => byKey.map((row) => row[column]));
  main.append(heading("Where the recipes differ"), element("div", "card scroll", data.differences.length ? table(header, body) : "Nowhere."));
}

document.title = `${data.sweep?.name ?? (several ? `${runs.length} runs` : runs[0].name)} · Ostro`;
if (data.sweep) showSweep(data.sweep);
else if (several) showRuns();
else showRun(runs[0]);
if (several && !data.sweep) showDifferences();
showCurves();
if (data.sweep && data.differences.some(([key]) => !data.sweep.runs[0].includes(key))) showDifferences();
const details = element("div");
if (several) main.append(heading("One run in detail", menu(runs.map((run) => run.name), (index) => showDetails(details, runs[index]))));
main.append(details);
showDetails(details, runs[0]);
document.body.dataset.ready = "true";
