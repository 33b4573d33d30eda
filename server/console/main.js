// The address's fragment picks the view.

const ON_SHOW = new Map([
  ["#cluster", drawTraffic],
  ["#keys", revisitKeys],
  ["#sql", listTables],
  ["#activity", updateActivity],
]);

function showView() {
  const view = ON_SHOW.has(location.hash) ? location.hash : "#cluster";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === view ? "page" : null;
    document.querySelector(`${link.hash}-view`).hidden = link.hash !== view;
  }
  ON_SHOW.get(view)();
}

ignoreRepeats();
startApi();
startCluster();
startKeyList();
startKeyEditor();
startSchema();
startHistory();
startSql();
poll(updateActivity);
addEventListener("hashchange", showView);
showView();
