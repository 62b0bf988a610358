"""Fifty made-up facts: how each is stated, how it is asked about later, and the answer."""

_TABLE = """
My sister's greyhound answers to Biscuit.|What is the name of the dog that my sister has?|Biscuit
We agreed to hold the retreat in Ljubljana.|Which city did we pick for the retreat?|Ljubljana
The landlord raised the rent to 1340 a month.|How much am I paying my landlord these days?|1340
I am allergic to walnuts, badly.|Which food allergy did I bring up?|walnuts
Our accountant is called Perpetua.|Who does our accounting?|Perpetua
The spare key hides under the blue heron statue.|Where would I find the spare keys?|heron
Grandmother's birthday falls on the ninth of March.|When should I send my grandmother a card?|ninth of March
The kitchen will be painted in sage.|What colour are we painting the kitchen?|sage
I ran the marathon in 3:52.|What was my marathon time?|3:52
The bakery on the corner shuts on Tuesdays.|On which day is the bakery closed?|Tuesdays
My bicycle is a secondhand Peugeot.|What make of bicycle do I ride?|Peugeot
The plumber quoted 480 for the boiler.|How expensive was the boiler repair going to be?|480
Our daughter is learning the oboe.|Which instrument does my daughter play?|oboe
The ferry leaves from pier eleven.|Where do we board the ferry?|pier eleven
I take my coffee with oat milk.|How do I like coffee served?|oat milk
The dentist moved my appointment to Friday noon.|When am I seeing the dentist?|Friday noon
We honeymooned on Madeira.|Where did we go for our honeymoon?|Madeira
The novel I am translating is by Halloran.|Whose book was I doing a translation of?|Halloran
Tomatoes failed in the greenhouse because of blight.|Why did I lose the tomato crop?|blight
My passport expires next October.|When do I have to renew the passport?|October
The choir rehearses in the old tannery.|Where are choir rehearsals held?|tannery
The neighbour keeps bees, four hives of them.|How many hives are there next door?|four hives
Staging deploys are frozen until the audit ends.|What is blocking deployment to staging?|audit ends
The invoice prefix for Norway is NRW.|How do we prefix Norwegian invoices?|NRW
Backups are retained for ninety days.|How long do we keep a backup?|ninety days
The mascot of the team is an axolotl.|Which animal is our mascot?|axolotl
My thesis was on medieval salt trade.|What subject did I write my thesis about?|salt trade
The piano tuner recommended a humidifier.|What did the man who tuned the piano advise?|humidifier
Uncle Tobias lent me his trailer.|Who did I borrow the trailer from?|Tobias
The wedding cake should be lemon and thyme.|What flavour did we want at the wedding?|lemon and thyme
I gave up squash after hurting my elbow.|Which injury made me quit squash?|elbow
The museum pass covers two adults only.|Can the children get into the museum on our pass?|two adults
Our mortgage is fixed at 3.1 percent.|What interest rate is on the mortgage?|3.1 percent
The attic insulation is sheep's wool.|What material insulates the attic?|wool
My first job was at a cannery in Tromso.|Where was I employed in my first job?|cannery
The telescope needs a new eyepiece.|Which part of the telescope must be replaced?|eyepiece
The sourdough starter is fed with rye.|What flour goes into the sourdough?|rye
Parking at the clinic costs nothing after six.|From what hour can I park free at the clinic?|after six
The podcast will launch with an episode on tides.|What is the opening podcast about?|tides
Her violin teacher comes from Porto.|Where is the person teaching violin from?|Porto
The aquarium must stay at 26 degrees.|How warm should the aquarium be?|26 degrees
I owe Marguerite a casserole dish.|What do I have to return to Marguerite?|casserole
The conference talk is limited to eighteen minutes.|How long may I speak at the conference?|eighteen
Winter tyres are stored at Okafor's garage.|Who is storing my tyres?|Okafor
The password hint is the lighthouse.|What reminder did I set for the password?|lighthouse
我家的猫叫团子，已经三岁了。|我的猫叫什么名字？|团子
项目的截止日期定在十一月底。|这个项目什么时候截止？|十一月底
来月の出張先は金沢に決まりました。|出張はどこへ行く予定でしたか？|金沢
Мой брат работает ветеринаром в Казани.|Какая работа у моего брата?|ветеринаром
Der Schlüssel zum Keller liegt im Nähkasten.|Wo finde ich den Schlüssel für den Keller?|Nähkasten
"""
FACTS = [tuple(row.split("|")) for row in _TABLE.strip().split("\n")]
