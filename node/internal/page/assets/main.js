// Connects the feeds, the user's choices and the sections.

import {showTransfers, showUpstreams} from './activity.js';
import {badge, byId, el, show} from './dom.js';
import {Feed} from './feed.js';
import {ago, count} from './format.js';
import {Listing, showImages} from './images.js';
import {healthTone, analyze} from './model.js';
import {showPeers} from './peers.js';
import {kept, offerThemes} from './preferences.js';
import {showTraffic} from './traffic.js';
import {showProblems, showRisks, showSummary} from './summary.js';

// Data older than this is not called live.
const liveFor = 10_000;

const token = kept('sessionStorage', 'kuik-token');
const chosen = {listing: new Listing(), openZones: new Set(), span: 'hour'};
const feed = (path, interval, timeout) => new Feed({path, interval, timeout, changed: renderSoon, refused: askForToken});
const status = feed('status', 2000, 5000);
const activity = feed('status/activity', 1000, 30_000);
const images = feed('status/images/recent', 2000, 70_000);
const feeds = [status, activity, images];

let analyzed = {};
let frame = 0;

// analyze walks every image, so it runs again only when the images or the peers' states have changed.
function currentAnalysis() {
  const members = status.data.peers.map(peer => `${peer.name} ${peer.state}`).join();
  if (analyzed.listed !== images.data || analyzed.members !== members) {
    analyzed = {listed: images.data, members, mesh: images.data && analyze(status.data.peers, images.data)};
  }
  return analyzed.mesh;
}

const currentView = () =>
  ({...chosen, status: status.data, activity: activity.data, mesh: currentAnalysis(), now: Date.now() + status.skew});

function healthBadge({health, problems}) {
  if (health === 'ok' && problems.length > 0) return badge('idle', `Mesh ok, ${count(problems.length, 'notice')}`);
  return badge(healthTone(health), `Mesh ${health}`);
}

function showConnection() {
  const failed = feeds.find(each => each.failure), report = activity.data ?? status.data;
  const age = Date.now() - Math.min(...feeds.filter(each => each.data).map(each => each.taken));
  document.body.classList.toggle('stale', Boolean(failed));
  document.title = [failed ? 'no answer' : report?.health, status.data?.name, 'kuik-mesh'].filter(Boolean).join(' · ');
  show(byId('health'), failed ? badge('idle', 'Health unknown') : report && healthBadge(report));
  show(byId('viewpoint'), status.data && `seen from ${status.data.name} · ${status.data.version}`);
  show(byId('freshness'),
    status.data && (failed || age > liveFor ? el('span.muted', {}, `Updated ${ago(age)}`) : el('span.live', {}, 'Live')));
  show(byId('trouble'), failed && el('p.banner', {},
    el('strong', {}, `Cannot read ${location.host}: ${failed.failure}. `),
    status.data && 'What follows may be out of date. ',
    'The page keeps trying, and every other peer serves it too.'));
}

function render() {
  showConnection();
  byId('loading').hidden = true;
  byId('board').hidden = !status.data;
  byId('forget').hidden = !status.data || !token.get();
  if (!status.data) return;
  byId('login').hidden = true;
  const view = currentView();
  for (const section of [showSummary, showRisks, showProblems, showPeers, showImages, showTransfers, showUpstreams, showTraffic])
    section(view);
}

function renderSoon() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(render);
}

// A hidden tab does not poll, since each request causes a call to every peer.
function follow() {
  for (const each of feeds) document.hidden ? each.stop() : each.start(token.get());
}

function askForToken() {
  show(byId('refusal'), token.get() && 'This peer does not accept that token. It changes when the mesh secret does.');
  token.set('');
  feeds.forEach(each => each.forget());
  render();
  byId('login').hidden = false;
  byId('token').focus();
}

function offerToken(event) {
  event.preventDefault();
  const text = byId('token').value.trim().replace(/^Bearer\s+/, '');
  byId('token').value = '';
  if (!/^[!-~]{1,512}$/.test(text)) return show(byId('refusal'), 'That is not a token. Paste the one word that the command prints.');
  show(byId('refusal'));
  token.set(text);
  follow();
}

function remember() {
  history.replaceState(null, '', chosen.listing.address);
}

// narrow replaces every filter, and scrolls to the list.
function narrow(fields) {
  chosen.listing.change({search: '', kind: '', owner: '', peer: '', ...fields});
  byId('search').value = '';
  byId('search').focus({preventScroll: true});
  byId('images').scrollIntoView();
}

const actions = {
  owner: owner => narrow({owner}),
  peer: peer => narrow({peer}),
  everything: () => narrow({}),
  allAtRisk: () => narrow({kind: 'risk', sort: 'copies', reverse: ''}),
  unfilter(field) {
    chosen.listing.change({[field]: ''});
    byId('search').focus(); // the focused button is about to be removed
  },
  kind: kind => chosen.listing.change({kind}),
  sort: column => chosen.listing.sortBy(column),
  page: page => chosen.listing.page = Number(page),
  image: name => chosen.listing.opened = chosen.listing.opened === name ? null : name,
  zone: name => chosen.openZones.delete(name) || chosen.openZones.add(name),
  span: span => chosen.span = span,
};

byId('board').addEventListener('click', event => {
  const button = event.target.closest('[data-action]:not([aria-disabled=true])');
  if (!button) return;
  actions[button.dataset.action](button.dataset.value);
  render();
  remember();
});

byId('search').value = chosen.listing.search;
byId('search').addEventListener('input', event => {
  chosen.listing.change({search: event.target.value});
  showImages(currentView());
  remember();
});

document.addEventListener('keydown', event => {
  if (event.key !== '/' || event.ctrlKey || event.metaKey || event.target instanceof HTMLInputElement) return;
  event.preventDefault();
  byId('search').select();
  byId('search').focus();
});

byId('login').addEventListener('submit', offerToken);
byId('forget').addEventListener('click', () => {
  token.set('');
  askForToken();
});
document.addEventListener('visibilitychange', () => byId('login').hidden && follow());
offerThemes(byId('theme'));
follow();
