// Each press of Back or Next works out here which stop it leads to, and sends that stop whole. So
// quick presses add up, whichever of them the server gets to see.
export default function ({ parentElement, data, setStateValue }) {
  const tour = (parentElement.tour ??= { presses: data.presses });
  // The answer to an earlier press must not undo the presses made since.
  if (data.presses >= tour.presses) tour.stop = data.stop;

  function onClick(event) {
    const isForward = event.target.closest(".st-key-tour-next");
    if (!isForward && !event.target.closest(".st-key-tour-back")) return;
    event.stopImmediatePropagation();
    tour.stop = (isForward ? data.nexts : data.backs)[tour.stop];
    setStateValue("move", { stop: tour.stop, presses: ++tour.presses });
  }

  tour.listening?.abort();
  tour.listening = new AbortController();
  addEventListener("click", onClick, { capture: true, signal: tour.listening.signal });
  return () => tour.listening.abort();
}
